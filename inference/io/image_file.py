"""The files themselves: NIfTI is read by nibabel, and NRRD by SimpleITK.

ITK does not read NIfTI-2 or a skewed grid, turns NaN into 0, and fills up a truncated file. Each
library is imported only once a file needs it, as both take a while to load.
"""

import gzip
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from inference.errors import Code, Refusal
from inference.image.geometry import Array, Geometry, check_size

NIFTI_SUFFIXES = (".nii.gz", ".nii")
# Between NIfTI's coordinates and DICOM's, in either direction.
_RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])
_MM_BY_UNIT_CODE = {1: 1000.0, 3: 0.001}
_SCANNER_FORM = 1
_SKEWED_COSINE = 1e-4


@dataclass(frozen=True, eq=False)
class ImageFile:
    """A volume's header, and the function that decodes it as (slice, row, column, layer).

    `shape_zyx` is the file's own. An axis of one voxel gets an empty second one in `geometry`, as
    a grid needs two. `rival` is the other grid of a NIfTI file whose qform and sform lie apart. A
    file that is not `oriented` does not say which side is the patient's left.
    """

    path: Path
    shape_zyx: tuple[int, ...]
    geometry: Geometry
    decode: Callable[[], Array]
    layers: int
    oriented: bool
    rival: Geometry | None = None
    tags: Mapping[str, str] = field(default_factory=dict)

    def read(self) -> Array:
        """Return the voxels on `geometry`."""
        with _refusing_damage(self.path):
            values = self.decode()
        lacking = np.subtract((*self.geometry.shape_zyx, self.layers), values.shape)
        return np.pad(values, [(0, count) for count in lacking]) if lacking.any() else values


def open_image(path: Path) -> ImageFile:
    """Read a file's header. Refuse one that is no 3D volume, or is too large."""
    with _refusing_damage(path):
        if path.name.lower().endswith(NIFTI_SUFFIXES):
            image = _open_nifti(path)
        else:
            image = _open_with_itk(path)
    check_size(image.geometry)
    return image


def write_image(path: Path, values: Array, origin_mm: Array, steps_xyz_mm: Array) -> None:
    """Write an array on a regular grid. The suffix chooses the format."""
    if path.name.lower().endswith(NIFTI_SUFFIXES) and _is_skewed(steps_xyz_mm):
        import nibabel

        affine = np.eye(4)
        affine[:3] = np.column_stack([*steps_xyz_mm, origin_mm])
        # It gets no qform, which cannot hold a skewed grid.
        nibabel.Nifti1Image(values.T, _RAS_TO_LPS @ affine, dtype=values.dtype).to_filename(path)
        return

    import SimpleITK as sitk

    spacing_mm = np.linalg.norm(steps_xyz_mm, axis=1)
    image = sitk.GetImageFromArray(values)
    image.SetOrigin(origin_mm.tolist())
    image.SetSpacing(spacing_mm.tolist())
    image.SetDirection((steps_xyz_mm.T / spacing_mm).ravel().tolist())
    sitk.WriteImage(image, path)


def lie_together(first: Geometry, second: Geometry) -> bool:
    """Return whether two grids have the same voxels, to within half of one."""
    corners = list(product(*[(0, size - 1) for size in first.shape_zyx]))
    is_near = np.abs(second.to_index(first.to_patient(corners)) - corners).max() < 0.5
    return bool(is_near) and first.shape_zyx == second.shape_zyx


def _is_skewed(steps_mm: Array) -> bool:
    directions = steps_mm / np.linalg.norm(steps_mm, axis=1, keepdims=True)
    return bool(np.abs(directions @ directions.T - np.eye(3)).max() > _SKEWED_COSINE)


def _open_nifti(path: Path) -> ImageFile:
    import nibabel

    try:
        image: Any = nibabel.load(path)
    except (nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError) as error:
        raise ValueError(error) from error
    header, shape = image.header, image.shape
    _check_3d(path, shape)
    dtype = header.get_data_dtype()
    if dtype.kind not in "iuf":
        raise Refusal(Code.INVALID_INPUT, f"{path} holds colours or complex numbers.")
    if (image.dataobj.slope, image.dataobj.inter) != (1, 0):
        dtype = np.dtype(np.float32)

    def decode() -> Array:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            values = np.asarray(image.from_stream(file).dataobj, dtype.newbyteorder("="))
            # Only at the end of a compressed file is its checksum compared.
            file.read(1)
        return np.moveaxis(values.reshape(*shape[:3], -1, order="F").T, 0, -1)

    forms = _nifti_forms(path, header)
    # Without either form, ITK too takes the axes as they come.
    affines = forms or [np.diag([*np.abs(header.get_zooms()[:3]), 1])]
    affines_mm = np.array(affines) * _MM_BY_UNIT_CODE.get(int(header["xyzt_units"]) & 7, 1)
    geometry, *others = [_grid(path, one[:3, 3], one[:3, :3].T, shape) for one in affines_mm]
    rival = others[0] if others and not lie_together(geometry, others[0]) else None
    layers = int(np.prod(shape[3:]))
    return ImageFile(path, shape[2::-1], geometry, decode, layers, bool(forms), rival)


def _nifti_forms(path: Path, header: Any) -> list[Array]:
    """Return the usable ones of sform and qform in DICOM's coordinates, the scanner's first."""
    sform, sform_code = header.get_sform(coded=True)
    qform, qform_code = None, 0
    # Its quaternion may be impossible.
    with suppress(ValueError):
        qform, qform_code = header.get_qform(coded=True)
    forms = []
    for form in sform, qform:
        if form is not None and np.isfinite(form).all() and np.linalg.det(form):
            forms.append(_RAS_TO_LPS @ form)
    if len(forms) < 2:
        return forms
    sform_axes, qform_axes = (_axis_letters(form) for form in forms)
    if sform_axes != qform_axes:
        sides = [[axes.find(letter) for letter in "LR"] for axes in (sform_axes, qform_axes)]
        what = "left and right" if sides[0] != sides[1] else "the directions of its axes"
        raise Refusal(
            Code.INVALID_INPUT,
            f"The qform and sform of {path} disagree on {what}: {qform_axes} against {sform_axes}. "
            "Convert it from DICOM again, or clear the code of the wrong form.",
        )
    # A qform cannot hold a skewed grid, so it is only an approximation of such an sform.
    if _is_skewed(forms[0][:3, :3].T):
        return forms[:1]
    if qform_code == _SCANNER_FORM and sform_code != _SCANNER_FORM:
        return forms[::-1]
    return forms


def _axis_letters(affine: Array) -> str:
    """Return where the indices grow towards, such as LPS."""
    letters = ""
    for step in affine[:3, :3].T:
        axis = np.abs(step).argmax()
        letters += ("LPS" if step[axis] > 0 else "RAI")[axis]
    return letters


def _open_with_itk(path: Path) -> ImageFile:
    import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    shape = reader.GetSize()
    _check_3d(path, shape if len(shape) == 3 else ())
    steps_mm = (np.reshape(reader.GetDirection(), (3, 3)) * reader.GetSpacing()).T
    tags = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    return ImageFile(
        path,
        shape[::-1],
        _grid(path, np.array(reader.GetOrigin()), steps_mm, shape),
        lambda: sitk.GetArrayFromImage(reader.Execute()).reshape(*shape[::-1], -1),
        reader.GetNumberOfComponents(),
        oriented="NRRD_space" in tags or path.suffix.lower() not in (".nrrd", ".nhdr"),
        tags=tags,
    )


def _check_3d(path: Path, shape: tuple[int, ...]) -> None:
    if len(shape) < 3 or min(shape) < 1:
        raise Refusal(Code.INVALID_INPUT, f"{path} is not a 3D volume.")


def _grid(path: Path, origin_mm: Array, steps_xyz_mm: Array, shape: tuple[int, ...]) -> Geometry:
    if max(shape[:3]) > 2**16 or not np.linalg.det(steps_xyz_mm):
        raise Refusal(Code.INVALID_INPUT, f"{path} has no usable size or voxel spacing.")
    return Geometry.regular(origin_mm, steps_xyz_mm[::-1], np.maximum(shape[2::-1], 2))


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, EOFError, ValueError, OSError, zlib.error) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        detail = " ".join(str(error).strip().splitlines()[-2:])
        reason = f"{path} cannot be read as NIfTI or NRRD: {detail}"
        raise Refusal(Code.DAMAGED_FILE, reason) from error
