"""A study on disk. Only `patients/` holds patient data, one folder for each patient."""

import io
import re
import shutil
from collections.abc import Mapping
from datetime import date
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from pydantic import BaseModel, ValidationError

from dicomnode.qa.blinded_review.design import CHOICES, Exhibit, Question, QuestionKind, StudyDesign
from inference.durable import sync, write_durably
from inference.errors import Code, Refusal
from inference.image.geometry import Array, Geometry, Volume
from inference.image.mask import Mask

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_DESIGN = "design.json"
_PATIENT = "patient.txt"


class AnswerSheet(BaseModel):
    """One observer's answers by question number. A preference is the name of the method."""

    role: str
    answers: dict[int, str] = {}


class Study:
    """One study's folder, which need not exist yet."""

    def __init__(self, data_dir: Path, name: str) -> None:
        if not _NAME.fullmatch(name):
            reason = f"{name!r}: a study's name has up to 64 letters, digits, - and _."
            raise Refusal(Code.INVALID_INPUT, reason)
        self.name, self.folder = name, data_dir / "studies" / name

    def exists(self) -> bool:
        """Return whether the study has been published."""
        return (self.folder / _DESIGN).exists()

    def design(self) -> StudyDesign:
        """Read the study's questions, or refuse."""
        try:
            return StudyDesign.model_validate_json((self.folder / _DESIGN).read_bytes())
        except FileNotFoundError as error:
            raise Refusal(Code.INVALID_INPUT, f"There is no study {self.name}.") from error
        except ValidationError as error:
            reason = f"The design of study {self.name} is damaged. Restore it from a backup."
            raise Refusal(Code.DAMAGED_FILE, reason) from error

    def publish(self, design: StudyDesign) -> None:
        """Write the design. This comes last, so that no observer meets half a study."""
        write_durably(self.folder / _DESIGN, design.model_dump_json().encode())

    def add_exhibit(
        self, exhibit: Exhibit, patient_id: str, volume: Volume, levels: Mapping[str, Array]
    ) -> None:
        """Store the CT around an organ, and each method's contour of it."""
        path, file = self._path(exhibit), io.BytesIO()
        path.parent.mkdir(parents=True, exist_ok=True)
        write_durably(path.with_name(_PATIENT), patient_id.encode())
        grid = volume.geometry
        np.savez_compressed(
            file,
            hu=volume.hu,
            origins_mm=grid.slice_origins_mm,
            steps_mm=[grid.row_step_mm, grid.column_step_mm],
            methods=list(levels),
            levels=list(levels.values()),
        )
        write_durably(path, file.getvalue())

    def read_exhibit(self, exhibit: Exhibit) -> tuple[Volume, dict[str, Mask]]:
        """Read the CT around an organ, and each method's contour of it."""
        with np.load(self._path(exhibit)) as file:
            hu, (row_step_mm, column_step_mm) = file["hu"], file["steps_mm"]
            grid = Geometry(file["origins_mm"], row_step_mm, column_step_mm, *hu.shape[1:])
            drawn = zip(file["methods"].tolist(), file["levels"], strict=True)
        return Volume(hu, grid), {method: Mask(levels, grid.whole) for method, levels in drawn}

    def sheets(self) -> dict[str, AnswerSheet]:
        """Read every observer's answers."""
        paths = sorted((self.folder / "answers").glob("*.json"))
        return {path.stem: AnswerSheet.model_validate_json(path.read_bytes()) for path in paths}

    def summary(self) -> dict[str, Any]:
        """Return the study's row in a list of studies."""
        design, sheets = self.design(), self.sheets()
        return {
            "study": self.name,
            "created": date.fromtimestamp(design.created_at).isoformat(),
            "methods": ", ".join(design.methods),
            "questions": len(design.questions),
            "observers": len(sheets),
            "answers": sum(len(sheet.answers) for sheet in sheets.values()),
        }

    def progress(self, observer: str) -> tuple[int, list[Question]]:
        """Return how many questions an observer has answered, and those left, in order."""
        answers = self._sheet(observer, "").answers
        left = [one for one in self.design().as_shown_to(observer) if one.number not in answers]
        return len(answers), [one for one in left if self._path(one.exhibit).exists()]

    def answer(self, observer: str, role: str, question: Question, choice: str) -> None:
        """Record an answer to a question as it was shown. The first answer stands."""
        choices = CHOICES[question.kind]
        if choice not in choices:
            raise Refusal(Code.INVALID_INPUT, f"Answer with one of: {', '.join(choices)}.")
        if question.kind is QuestionKind.PREFERENCE:
            choice = question.methods[choices.index(choice)]
        path = self._sheet_path(observer)
        with FileLock(path.with_suffix(".lock")):
            sheet = self._sheet(observer, role)
            sheet.answers.setdefault(question.number, choice)
            write_durably(path, sheet.model_dump_json().encode())

    def set_aside(self, observer: str) -> str | None:
        """Move an observer's answers, if any, to a name that no user can have, and return it."""
        path = self._sheet_path(observer)
        if not path.exists():
            return None
        names = (f"{observer} (former {number})" for number in count(1))
        name = next(name for name in names if not self._sheet_path(name).exists())
        path.rename(self._sheet_path(name))
        sync(path.parent)
        return name

    def _sheet(self, observer: str, role: str) -> AnswerSheet:
        path = self._sheet_path(observer)
        if not path.exists():
            return AnswerSheet(role=role)
        return AnswerSheet.model_validate_json(path.read_bytes())

    def _sheet_path(self, observer: str) -> Path:
        return self.folder / "answers" / f"{observer}.json"

    def _path(self, exhibit: Exhibit) -> Path:
        return self.folder / "patients" / str(exhibit.patient) / f"{exhibit.number}.npz"


def find_studies(data_dir: Path) -> list[Study]:
    """Return the published studies of a data folder."""
    names = [path.parent.name for path in sorted(data_dir.glob(f"studies/*/{_DESIGN}"))]
    return [Study(data_dir, name) for name in names if _NAME.fullmatch(name)]


def remove_patient_from_studies(data_dir: Path, patient_id: str) -> int:
    """Delete a patient's pictures from every study, and return from how many. Answers stay."""
    removed = 0
    for id_file in list(data_dir.glob(f"studies/*/patients/*/{_PATIENT}")):
        if id_file.read_bytes() != patient_id.encode():
            continue
        # The ID goes last, so that a second try finds whatever a crash has left.
        for path in set(id_file.parent.iterdir()) - {id_file}:
            path.unlink()
        shutil.rmtree(id_file.parent)
        removed += 1
    return removed
