"""The CTs that a path holds: a NIfTI file, a DICOM folder, or a folder of such cases."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dicomnode.dicom.ct.header import Header, read_header
from dicomnode.dicom.ct.pixels import read_volume
from dicomnode.dicom.ct.stack import IGNORABLE_CODES, Stack, build_stack
from dicomnode.dicom.folder import files_below, is_dicom, read_series
from dicomnode.offline import nnunet_layout
from inference.errors import Code, Refusal
from inference.image.geometry import Volume
from inference.io import nifti


@dataclass(frozen=True)
class ScanSource:
    """A CT that is yet to be read.

    `case` is its folder, relative to the path given. `source` is a file, or a DICOM series.
    """

    case: Path
    source: Path | Sequence[Header]

    def read(self, *, force: bool = False) -> tuple[Volume, Stack | None]:
        """Return the volume, and its stack if it is DICOM."""
        if isinstance(self.source, Path):
            return nifti.read_ct(self.source), None
        stack = build_stack(self.source, force=force)
        return read_volume(stack), stack


def find_scans(root: Path) -> list[ScanSource]:
    """Find the CTs at or below a path, or refuse if there is none.

    Localizers, plans and the like beside a CT are passed over. Alone, they are refused by name.
    """
    if root.is_file():
        if is_dicom(root):
            return [ScanSource(Path(), [read_header(root)])]
        return [ScanSource(Path(), root)]
    folders = []
    sources: list[Path | Sequence[Header]] = []
    for folder in sorted({path.parent for path in files_below(root) if nifti.stem(path)}):
        if nnunet_layout.is_image_folder(folder):
            for case, path in nnunet_layout.find_cts(folder).items():
                folders.append(nnunet_layout.case_name(root, folder, case))
                sources.append(path)
        elif ct := nifti.find_ct(folder):
            folders.append(folder.relative_to(root))
            sources.append(ct)
    series = read_series(root)
    for headers in filter(_may_be_ct, series):
        folders.append(common_folder(header.path for header in headers).relative_to(root))
        sources.append(headers)
    if sources:
        return list(map(ScanSource, unique_case_names(folders), sources))
    if series:
        # This raises the reason why it is no CT.
        build_stack(max(series, key=len))
    raise Refusal(Code.INVALID_INPUT, f"No DICOM file and no ct.nii.gz in or below {root}.")


def common_folder(files: Iterable[Path | str]) -> Path:
    """Return the deepest folder that holds all the files."""
    return Path(os.path.commonpath([Path(file).parent for file in files]))


def _may_be_ct(headers: Sequence[Header]) -> bool:
    return any(
        header.refusal is None or header.refusal.code not in IGNORABLE_CODES for header in headers
    )


def unique_case_names(folders: Sequence[Path]) -> list[Path]:
    """Name each series by its folder. Those that share a folder get a number each."""
    counts = Counter(folders)
    numbers: Counter[Path] = Counter()
    names = []
    for folder in folders:
        if counts[folder] == 1:
            names.append(folder)
        else:
            numbers[folder] += 1
            names.append(folder / f"series-{numbers[folder]}")
    return names
