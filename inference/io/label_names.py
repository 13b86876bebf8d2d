"""The names that other programs give to a file's labels: 3D Slicer's, and nnU-Net's."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from inference.errors import Code, Refusal

DATASET_FILE = "dataset.json"
NNUNET_LABEL_FOLDERS = ("labelsTr", "labelsTs")


class Segment(NamedTuple):
    """One of 3D Slicer's segments. Without a `value`, it is all of its layer."""

    name: str
    layer: int
    value: int | None


def slicer_segments(path: Path, tags: Mapping[str, str], layers: int) -> list[Segment]:
    """Return the segments that the header of a `.seg.nrrd` file lists."""
    found = filter(None, (re.fullmatch(r"Segment(\d+)_(Name|ID)", key) for key in tags))
    segments = []
    for number in sorted({int(match[1]) for match in found}):
        key = f"Segment{number}_"
        name = _decoded(tags.get(f"{key}Name") or tags.get(f"{key}ID") or f"Segment {number}")
        # Before Slicer 4.11, each segment had a layer of its own, and the header gave neither.
        layer, value = tags.get(f"{key}Layer", str(number)), tags.get(f"{key}LabelValue")
        if not layer.isdecimal() or int(layer) >= layers or not (value or "1").isdecimal():
            raise Refusal(
                Code.DAMAGED_FILE,
                f"In {path}, segment {name!r} has a {key}Layer or {key}LabelValue that the file's "
                f"{layers} layers do not hold. Save it from 3D Slicer again.",
            )
        segments.append(Segment(name, int(layer), int(value) if value else None))
    return segments


def _decoded(text: str) -> str:
    """SimpleITK escapes what is not UTF-8. Older versions of Slicer wrote Latin-1."""
    if any("\ud800" <= letter <= "\udfff" for letter in text):
        return text.encode(errors="surrogateescape").decode("latin-1")
    return text


def names_file(folder: Path, stem: str) -> Path | None:
    """Return the file that names the values of the label map `stem` in `folder`, if any does."""
    candidates = [folder / f"{stem}_ColorTable.ctbl", folder / f"{stem}.ctbl"]
    if folder.absolute().name in NNUNET_LABEL_FOLDERS:
        candidates.append(folder.absolute().parent / DATASET_FILE)
    elif holds_predictions(folder):
        candidates.append(folder / DATASET_FILE)
    return next(filter(Path.is_file, candidates), None)


def holds_predictions(folder: Path) -> bool:
    """Return whether nnU-Net has predicted into a folder. It leaves both files there."""
    return (folder / DATASET_FILE).is_file() and (folder / "plans.json").is_file()


def read_names(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the values of each name. In nnU-Net, a region has several."""
    if path.name != DATASET_FILE:
        rows = re.findall(r"^(\d+)[ \t]+(\S+)", path.read_text("utf-8-sig", "replace"), re.M)
        pairs: list[tuple[str, Any]] = [(name, value) for value, name in rows]
    else:
        pairs = list(read_dataset_table(path, "labels").items())
        # Version 1 and the Medical Segmentation Decathlon go from the value to the name.
        if all(key.isdecimal() for key, _ in pairs):
            pairs = [(str(name), value) for value, name in pairs]
    names: dict[str, tuple[int, ...]] = {}
    for name, listed in pairs:
        values = listed if isinstance(listed, list) else [listed]
        if not all(str(value).isdecimal() for value in values):
            raise Refusal(Code.INVALID_INPUT, f"In {path}, label {name!r} is no whole number.")
        names[name] = names.get(name, ()) + tuple(filter(None, map(int, values)))
    return names


def read_dataset_table(path: Path, *keys: str) -> dict[str, Any]:
    """Return the first of the tables `keys` that nnU-Net's `dataset.json` has, or an empty one."""
    try:
        dataset = json.loads(path.read_bytes())
        return dict(next(filter(None, map(dataset.get, keys)), {}))
    except (ValueError, TypeError, AttributeError) as error:
        raise Refusal(Code.INVALID_INPUT, f"{path} is not as nnU-Net writes it: {error}") from error
