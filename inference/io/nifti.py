"""NIfTI and NRRD volumes, and the folders that hold a CT with its masks.

Ours is `ct.nii.gz` beside `segmentations/<organ>.nii.gz`; docs/models/cases.md has others.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from inference.anatomy.names import standard_name
from inference.errors import Code, Refusal
from inference.image.field_of_view import clear_padding
from inference.image.geometry import Array, Geometry, Volume, box_shape, with_margin
from inference.image.mask import Mask
from inference.image.resample import AIR_HU, resample
from inference.io import label_names
from inference.io.image_file import NIFTI_SUFFIXES, ImageFile, lie_together, open_image, write_image
from inference.io.label_names import Segment
from inference.io.mask_values import NotAMaskError, to_labels

SUFFIXES = (*NIFTI_SUFFIXES, ".seg.nrrd", ".nrrd", ".nhdr")
MASK_FOLDER = "segmentations"
PSEUDO_FOLDER = "pseudo-contours"
MASK_FOLDERS = (MASK_FOLDER, "structures")
_HIGHEST_AIR_HU = -500
# In order of preference: ours, then DeepMind's, HaN-Seg's, PDDCA's, SegRap's and StructSeg's.
_CT_STEMS = ("ct", "ct_image", ".*_img_ct", "img", "image", "data")
_OTHER_IMAGES = re.compile(rf"{'|'.join(_CT_STEMS)}|.*_img_.*|image_.*|(rt)?dose|mri?|pet", re.I)


def stem(path: Path) -> str | None:
    """Return a file's name without its NIfTI or NRRD suffix, or None for any other file."""
    if path.name.startswith("."):
        return None
    for suffix in SUFFIXES:
        if path.name.lower().endswith(suffix):
            return path.name[: -len(suffix)]
    return None


def organ_name(path: Path) -> str:
    """Return a mask file's name, without what HaN-Seg and dcmrtstruct2nii put before the organ."""
    name = re.sub(r".*_OAR_", "", stem(path) or path.stem)
    # In our own folder, a name is as somebody signed it off.
    if path.parent.name == MASK_FOLDER:
        return name
    return re.sub(r"^mask_(?=.)", "", name)


def names_file(path: Path) -> Path | None:
    """Return the file that names a label map's values, if there is one."""
    return label_names.names_file(path.parent, stem(path) or path.stem)


def find_ct(case: Path) -> Path | None:
    """Return the CT file in a case's folder."""
    files = sorted(case.iterdir())
    for pattern in _CT_STEMS:
        for path in files:
            if re.fullmatch(pattern, stem(path) or "", re.I):
                return path
    return None


def find_masks(case: Path) -> list[Path]:
    """Return the files in the case's mask folder or, if it has none, those beside its images."""
    entries = sorted(case.iterdir())
    folders = [path for path in entries if path.name.lower() in MASK_FOLDERS and path.is_dir()]
    masks: list[Path] = []
    for folder in folders:
        masks += filter(stem, sorted(folder.iterdir()))
    if not folders:
        for path in entries:
            name = stem(path)
            if name and not _OTHER_IMAGES.fullmatch(name):
                masks.append(path)
    return masks


def read_geometry(path: Path) -> Geometry:
    """Read a file's grid, without decoding its voxels."""
    return open_image(path).geometry


def read_volume(path: Path) -> Volume:
    """Read a volume that is known to be sound, such as one of our own."""
    image = open_image(path)
    return _without_padding(_scalar_values(image), image.geometry)


def read_ct(path: Path) -> Volume:
    """Read a user's CT. Refuse one that has no left and right, or is not in Hounsfield units."""
    image = open_image(path)
    if not image.oriented:
        raise Refusal(
            Code.INVALID_INPUT,
            f"{path} has no qform, sform or `space`, so it does not say which side is the "
            "patient's left. Convert it from DICOM again.",
        )
    hu = _scalar_values(image)
    if not _are_hounsfield_units(hu):
        raise Refusal(
            Code.NOT_CT,
            f"The values of {path} are not Hounsfield units: they run from {hu.min():g} to "
            f"{hu.max():g}, and air is -1000. Save it without an offset, window or normalisation.",
        )
    return _without_padding(hu, image.geometry)


def _are_hounsfield_units(hu: Array) -> bool:
    """Every scan of a head shows air, and its soft tissue does not lie where air should."""
    sample = hu[::4, ::8, ::8]
    # An intercept that was applied twice puts air at about -2000.
    if (sample < 3 * _HIGHEST_AIR_HU).mean() > 0.5 and (sample > _HIGHEST_AIR_HU).mean() < 0.05:
        return False
    return bool(sample.min() <= _HIGHEST_AIR_HU or hu.min() <= _HIGHEST_AIR_HU)


def _scalar_values(image: ImageFile) -> Array:
    if image.layers > 1 or min(image.shape_zyx) < 2:
        raise Refusal(
            Code.INVALID_INPUT,
            f"{image.path} is no CT: it is not a 3D volume with one value per voxel.",
        )
    values = image.read()[..., 0]
    if values.dtype.kind == "f":
        # Resampling tools leave NaN where they had no value.
        values[~np.isfinite(values)] = AIR_HU
    return values


def _without_padding(hu: Array, geometry: Geometry) -> Volume:
    # An unsigned type cannot hold air, so such a file is not in HU.
    if hu.dtype.kind != "u":
        clear_padding(hu)
    return Volume(hu, geometry)


def check_placed(ct: Path, masks: Sequence[Path]) -> None:
    """Refuse masks whose place is in doubt, because their CT's qform and sform lie apart."""
    image = open_image(ct)
    if image.rival is None:
        return
    for path in masks:
        mask = open_image(path)
        if not any(lie_together(g, image.geometry) for g in (mask.geometry, mask.rival) if g):
            raise _two_places(ct, f"{path.name} may belong on either")


def _two_places(path: Path, doubt: str) -> Refusal:
    return Refusal(
        Code.INVALID_INPUT,
        f"The qform and sform of {path} put it in two places, and {doubt}. "
        "Clear the code of the wrong form.",
    )


def read_masks(case: Path, geometry: Geometry) -> dict[str, Mask]:
    """Read a case's contoured organs onto `geometry`. An empty file counts as not contoured."""
    masks: dict[str, Mask] = {}
    for path in find_masks(case):
        masks.update(read_rois(path, geometry))
    return masks


def read_rois(path: Path, geometry: Geometry) -> Iterator[tuple[str, Mask]]:
    """Yield what one file holds, on `geometry`, under the names that it gives."""
    image = open_image(path)
    own = image.geometry
    if image.rival and lie_together(image.rival, geometry):
        own = image.rival
    elif image.rival and not lie_together(own, geometry):
        raise _two_places(path, "neither is its CT's grid")
    segments = label_names.slicer_segments(path, image.tags, image.layers)
    regions = _segments(image, segments) if len(segments) > 1 else _labels(image, segments)
    for name, voxels in regions:
        mask = Mask.of(voxels)
        if mask is None:
            continue
        moved = _onto(mask, own, geometry)
        if moved is None:
            reason = f"{path} covers no voxel of its CT. Save it on the CT's grid."
            raise Refusal(Code.INVALID_INPUT, reason)
        yield name, moved


def write_volume(path: Path, values: Array, geometry: Geometry) -> None:
    """Write an array with its grid. The suffix chooses the format."""
    origin_mm, last_mm = geometry.slice_origins_mm[[0, -1]]
    step_mm = (last_mm - origin_mm) / (len(values) - 1)
    upright_step_mm = geometry.normal * np.linalg.norm(step_mm)
    # ITK reads no skewed NIfTI file, so a grid that is all but square is written as square.
    for slice_step_mm in upright_step_mm, step_mm:
        even_mm = origin_mm + np.arange(len(values))[:, None] * slice_step_mm
        if np.abs(even_mm - geometry.slice_origins_mm).max() <= 0.1:
            path.parent.mkdir(parents=True, exist_ok=True)
            steps_mm = np.stack([geometry.column_step_mm, geometry.row_step_mm, slice_step_mm])
            write_image(path, values, origin_mm, steps_mm)
            return
    raise Refusal(
        Code.INVALID_INPUT,
        "NIfTI cannot hold an unevenly spaced grid. "
        "Give an output ending in .dcm to get an RTSTRUCT.",
    )


def write_masks(case: Path, masks: Mapping[str, Mask], geometry: Geometry) -> None:
    """Write each mask into the case's mask folder, on the whole grid."""
    for name, mask in masks.items():
        voxels = mask.within(geometry.whole).view(np.uint8)
        write_volume(case / MASK_FOLDER / f"{name}.nii.gz", voxels, geometry)


def _segments(image: ImageFile, segments: Sequence[Segment]) -> Iterator[tuple[str, Array]]:
    layers = image.read()
    for name, layer, value in segments:
        values = layers[..., layer]
        yield name, values > 0 if value is None else values == value


def _labels(image: ImageFile, segments: Sequence[Segment]) -> Iterator[tuple[str, Array]]:
    """Yield a label map's values, or the one organ that the file or its lone segment names."""
    path = image.path
    if image.layers > 1:
        raise Refusal(Code.INVALID_INPUT, f"{path} is an image, not a mask. Move it elsewhere.")
    name = organ_name(path)
    if segments:
        name = _lone_segments_name(path, name, segments[0].name)
    table = names_file(path)
    is_label_map = bool(
        table
        or name.lower() in ("label", "labels")
        or path.absolute().parent.name in label_names.NNUNET_LABEL_FOLDERS
    )
    is_one_organ = not is_label_map and bool(segments or standard_name(name))
    try:
        labels = to_labels(
            image.read()[..., 0], is_one_organ=is_one_organ, is_label_map=is_label_map
        )
    except NotAMaskError as error:
        raise Refusal(Code.INVALID_INPUT, f"{path} {error}") from None
    inside = labels != 0
    values = [] if is_one_organ else np.unique(labels[inside]).tolist()
    if len(values) < 2 and not is_label_map:
        yield name, inside
        return
    unnamed = set(values)
    for label, own in (label_names.read_names(table) if table else {}).items():
        unnamed.difference_update(own)
        # nnU-Net's label for voxels that nobody has looked at.
        if label != "ignore" and not set(own).isdisjoint(values):
            yield label, np.logical_or.reduce([labels == value for value in own])
    for value in sorted(unnamed):
        yield f"label {value}", labels == value


def _lone_segments_name(path: Path, file_name: str, segment_name: str) -> str:
    """Slicer's own names say nothing: `Segmentation` for a file, and `Segment_1` for a segment."""
    by_file, by_segment = standard_name(file_name), standard_name(segment_name)
    if by_file and by_segment and by_file != by_segment:
        reason = f"{path} is named after {by_file}, but its segment after {by_segment}. Rename one."
        raise Refusal(Code.INVALID_INPUT, reason)
    if not by_file and (by_segment or file_name.lower().startswith("segmentation")):
        return segment_name
    return file_name


def _onto(mask: Mask, source: Geometry, target: Geometry) -> Mask | None:
    box = target.box_around(with_margin(source.bounds_mm(mask.box), source.spacing_zyx_mm.max()))
    if not all(box_shape(box)):
        return None
    return Mask.of(resample(mask.voxels, source.cropped(mask.box), target, box) > 0.5, box)
