"""Small pieces of text that several commands and pages show."""

import csv
import io
from collections.abc import Mapping, Sequence
from itertools import chain


def printable(text: str) -> str:
    """Replace control characters with "?". A terminal would obey escape codes among them."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def describe_device(device: str, why_not_gpu: str) -> str:
    """Name the device that a model runs on, and why that is not the GPU."""
    if why_not_gpu:
        return f"{device} ({why_not_gpu})"
    return str(device)


def as_csv(rows: Sequence[Mapping[str, object]]) -> bytes:
    """Return rows as a CSV file that a spreadsheet opens safely."""
    text = io.StringIO(newline="")
    writer = csv.DictWriter(text, list(dict.fromkeys(chain.from_iterable(rows))))
    writer.writeheader()
    for row in rows:
        writer.writerow({key: _csv_cell(value) for key, value in row.items()})
    # Without the byte order mark, Excel misreads accents.
    return text.getvalue().encode("utf-8-sig")


def _csv_cell(value: object) -> object:
    """A spreadsheet would run a name like `-PTV` or `=A1` as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    if isinstance(value, float):
        return f"{value:.6g}"
    return value
