"""Reading a list of patients as a spreadsheet saves it. An ID is text, and is never corrected."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime
from pathlib import Path

from inference.errors import Code, Refusal

MAX_PATIENTS = 100_000
MAX_LIST_BYTES = 50_000_000
_MAX_ID_LENGTH = 64
_SEPARATORS = ",;\t|"
# Headings are compared in lower case, by their letters and digits alone.
_ID_HEADINGS = (
    *("patientid", "patientids", "patid", "ptid", "patientid1", "patientidentifier"),
    *("patientnumber", "patientno", "patientnr", "patnr", "patientenid", "idpatient"),
    *("mrn", "patientmrn", "medicalrecordnumber", "hospitalnumber", "hospitalno"),
)
# These count only where none of the others is there.
_VAGUE_ID_HEADINGS = ("id", "id1", "ids", "patient", "patients")
_ISSUER_HEADINGS = ("issuer", "issuerofpatientid")
_BIRTH_DATE_HEADINGS = ("birthdate", "dateofbirth", "dob", "patientbirthdate", "patientsbirthdate")
_DATE_FORMATS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y"),
    *("%d %b %Y", "%d %b %y", "%d %B %Y", "%b %d %Y", "%B %d %Y"),
)

# A line number and that line's cells.
_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class ListedPatient:
    """A patient to fetch. `birth_dates` has each DICOM date that the list's cell can mean."""

    id: str
    issuer: str = ""
    birth_dates: frozenset[str] = frozenset()


@dataclass(frozen=True)
class PatientList:
    """Each patient once, in the list's order, and the lines that have text but no ID."""

    patients: list[ListedPatient]
    lines_without_id: list[int] = field(default_factory=list)


def read_patient_list(path: Path, id_heading: str | None = None) -> PatientList:
    """Read a CSV file, or refuse it. `id_heading` names the column of IDs if it is unusual."""
    try:
        return _parse(_read_text(path), id_heading)
    except (ValueError, csv.Error) as error:
        raise Refusal(Code.INVALID_INPUT, f"{path}: {error}.") from error


def _read_text(path: Path) -> str:
    if path.stat().st_size > MAX_LIST_BYTES:
        raise ValueError(f"it is over {MAX_LIST_BYTES // 10**6} MB. Keep only the column of IDs")
    # Names in another encoding do no harm. An ID in one is refused below.
    text = path.read_text("utf-8-sig", "replace")
    if "\0" in text:
        raise ValueError("this is a workbook, or text in UTF-16. Save it as CSV UTF-8")
    return text


def _parse(text: str, id_heading: str | None) -> PatientList:
    headings, id_column, rows = _find_table(text, id_heading)
    issuer_column = _column_of(headings, _ISSUER_HEADINGS)
    birth_column = _column_of(headings, _BIRTH_DATE_HEADINGS)
    patients: dict[ListedPatient, None] = {}
    lines_without_id = []
    for line, cells in rows:
        if cells == headings:
            continue
        try:
            patient_id = _parse_id(_cell(cells, id_column))
            birth_dates = _parse_birth_date(_cell(cells, birth_column))
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from error
        if patient_id:
            patients[ListedPatient(patient_id, _cell(cells, issuer_column), birth_dates)] = None
        else:
            lines_without_id.append(line)
    if not patients:
        raise ValueError("it lists no patient")
    if len(patients) > MAX_PATIENTS:
        raise ValueError(f"it lists over {MAX_PATIENTS:,} patients. Split it")
    return PatientList(list(patients), lines_without_id)


def _find_table(text: str, id_heading: str | None) -> tuple[list[str], int, list[_Row]]:
    """Return the headings, the column of IDs, and the rows below the headings."""
    tables = [_read_rows(text, separator) for separator in _SEPARATORS]
    choices = [(_plain(id_heading),)] if id_heading else [_ID_HEADINGS, _VAGUE_ID_HEADINGS]
    for known in choices:
        found = []
        for rows in tables:
            for place, (_, cells) in enumerate(rows):
                column = _column_of(cells, known)
                if column is not None:
                    found.append((cells, column, rows[place + 1 :]))
                    if _width(cells) > 1:
                        break
        if found:
            # A title may look like a heading. The real headings have the most cells.
            headings, column, rows = max(found, key=lambda table: _width(table[0]))
            if _width(headings) == 1:
                _check_one_column(tables, below_line=rows[0][0] if rows else 0)
            elif known == _VAGUE_ID_HEADINGS:
                _check_not_row_numbers(
                    headings[column], [_cell(cells, column) for _, cells in rows]
                )
            return headings, column, rows
    if id_heading:
        raise ValueError(f"no column is headed {id_heading!r}")
    _check_one_column(tables, below_line=0)
    # A spreadsheet may have added empty columns on either side.
    rows = max(tables, key=lambda rows: sum(len(cells) for _, cells in rows))
    return [], 0, [(line, list(filter(None, cells))) for line, cells in rows]


def _read_rows(text: str, separator: str) -> list[_Row]:
    """Return the rows that are neither empty nor comments."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = []
    for raw_cells in reader:
        cells = [cell.strip() for cell in raw_cells]
        if any(cells) and not cells[0].startswith(("# ", "sep=", "```")):
            rows.append((reader.line_num, cells))
    return rows


def _check_one_column(tables: Sequence[list[_Row]], below_line: int) -> None:
    for rows in tables:
        for line, cells in rows:
            if line >= below_line and _width(cells) > 1:
                raise ValueError(
                    f"line {line} has several columns. Head the one with the IDs `PatientID` and "
                    "the others as you like, or name it with --column"
                )


def _check_not_row_numbers(heading: str, cells: list[str]) -> None:
    """Refuse a column headed `ID` that may number the rows. Some patient may have the ID 1."""
    if cells and all(re.fullmatch(r"0|[1-9]\d{0,3}|", cell) for cell in cells):
        raise ValueError(
            f"the column {heading!r} seems to number the rows. "
            "Name the column of patient IDs with --column"
        )


def _column_of(headings: Sequence[str], known: Collection[str]) -> int | None:
    columns = [place for place, heading in enumerate(headings) if _plain(heading) in known]
    if len(columns) > 1:
        names = " and ".join(repr(headings[place]) for place in columns)
        raise ValueError(f"the columns {names} mean the same. Delete one, or use --column")
    return columns[0] if columns else None


def _parse_id(cell: str) -> str:
    # Spreadsheets keep leading zeros by ="00123" or by '00123.
    formula = re.fullmatch(r'="(.*)"', cell)
    patient_id = (formula[1] if formula else cell.removeprefix("'")).strip()
    if re.fullmatch(r"\d([.,]\d+E\+?|E\+)\d+", patient_id, re.IGNORECASE):
        raise ValueError(
            f"the spreadsheet has rounded an ID to {patient_id}. Format the column as text, "
            "and enter the IDs again"
        )
    if "\N{REPLACEMENT CHARACTER}" in patient_id:
        raise ValueError("an ID has a letter in another encoding. Save the list as CSV UTF-8")
    if len(patient_id) > _MAX_ID_LENGTH or "\\" in patient_id or not patient_id.isprintable():
        raise ValueError(
            f"{patient_id[:_MAX_ID_LENGTH]!r} is no patient ID, which has at most "
            f"{_MAX_ID_LENGTH} printable characters and no backslash"
        )
    return patient_id


def _parse_birth_date(cell: str) -> frozenset[str]:
    """Return each reading of a date. It only confirms an ID, so day and month need no guess."""
    if not cell:
        return frozenset()
    without_time = re.sub(r"[ T]\d\d?:\d\d.*", "", cell)
    words = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", without_time)
    words = re.sub(r"\W+", " ", words).strip()
    readings = set()
    for pattern in _DATE_FORMATS:
        with suppress(ValueError):
            day = datetime.strptime(words, pattern).date()
            readings.add(day)
            if "%y" in pattern:
                readings.update(_in_both_centuries(day))
    if not readings:
        raise ValueError(f"{cell!r} is no birth date. Write it as 1950-12-31")
    return frozenset(f"{day:%Y%m%d}" for day in readings)


def _in_both_centuries(day: date) -> list[date]:
    return [day.replace(year=century + day.year % 100) for century in (1900, 2000)]


def _cell(cells: Sequence[str], column: int | None) -> str:
    if column is None or column >= len(cells):
        return ""
    return cells[column]


def _width(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())
