"""From a stack's files to Hounsfield units."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from openjpeg.utils import get_parameters
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels.utils import iter_pixels
from pydicom.tag import Tag

from dicomnode.dicom.ct.header import Frame, Header
from dicomnode.dicom.ct.imagecodecs_plugin import plugin_for
from dicomnode.dicom.ct.stack import Stack, StackImage, conflict
from dicomnode.dicom.files import get_numbers, get_optional, read_dataset, refusing_damage
from dicomnode.dicom.pydicom_patches import check_image_size, jpeg_size
from inference.errors import Refusal
from inference.image.field_of_view import LOWEST_HU, clear_padding
from inference.image.geometry import Array, Volume
from inference.image.parallel import parallel_map

PlaneReader = Callable[[Header], Iterable[tuple[Frame, Array]]]

_NUMBER_OF_FRAMES, _PIXEL_DATA = 0x00280008, 0x7FE00010
_GREY = Dataset()
_GREY.SamplesPerPixel, _GREY.PhotometricInterpretation = 1, "MONOCHROME2"
_PIXEL_TAGS = (
    *map(Tag, ("Rows", "Columns", "NumberOfFrames", "BitsAllocated", "BitsStored")),
    *map(Tag, ("PixelRepresentation", "PixelPaddingValue", "PixelPaddingRangeLimit", "PixelData")),
)


def read_volume(stack: Stack, planes: PlaneReader | None = None) -> Volume:
    """Decode a stack into a volume, on every core. `planes` may stand in for `read_planes`.

    Repeats of a slice must be equal. A damaged copy does no harm beside a sound one.
    """
    z_by_file: dict[Header, dict[Frame, int]] = defaultdict(dict)
    for z, copies in enumerate(stack.copies):
        for header, frame in copies:
            z_by_file[header][frame] = z
    hu = np.empty(stack.geometry.shape_zyx, np.int16)
    filled: set[int] = set()
    damage: dict[int, Refusal] = {}
    conflicts: dict[int, StackImage] = {}
    lock = threading.Lock()

    def read_file(header: Header) -> None:
        z_of_frame = z_by_file[header]
        try:
            for frame, plane in (planes or read_planes)(header):
                z = z_of_frame[frame]
                with lock:
                    if z in filled and not np.array_equal(hu[z], plane):
                        conflicts[z] = StackImage(header, frame)
                    hu[z] = plane
                    filled.add(z)
        except Refusal as refusal:
            damage.update(dict.fromkeys(z_of_frame.values(), refusal))

    parallel_map(read_file, z_by_file)
    if conflicts:
        z = min(conflicts)
        other = next(image for image in stack.copies[z] if image.frame is not conflicts[z].frame)
        raise conflict(other, conflicts[z], "a position", "PixelData")
    lost = damage.keys() - filled
    if lost:
        raise damage[min(lost)]
    clear_padding(hu)
    return Volume(hu, stack.geometry)


def read_planes(header: Header) -> Iterator[tuple[Frame, Array]]:
    """Decode a file, and yield each frame with its Hounsfield units."""
    with refusing_damage(header.path):
        dataset = _read_pixel_module(header)
        check_codestreams(dataset)
        plugin = plugin_for(dataset.file_meta.TransferSyntaxUID)
        indices = [frame.index for frame in header.frames]
        planes = iter_pixels(dataset, indices=indices, decoding_plugin=plugin)
        for frame, stored in zip(header.frames, planes, strict=True):
            if stored.shape != (frame.rows, frame.columns):
                raise ValueError("the pixels are not one grey value each")
            yield frame, _to_hu(stored, frame, dataset)


def _read_pixel_module(header: Header) -> Dataset:
    """Read only what decoding needs, so that no other attribute can stand in its way."""
    dataset = read_dataset(header.path, last_tag=_PIXEL_DATA, only=_PIXEL_TAGS)
    for keyword in "BitsAllocated", "BitsStored", "PixelRepresentation":
        if not isinstance(get_optional(dataset, keyword), int):
            raise ValueError(f"{keyword} is missing or malformed")
    # The header has shown that it is grey, and which frames it has at least.
    frames = header.frames[-1].index + 1
    if header.sop_class_uid != uid.CTImageStorage:
        stated = get_numbers(dataset, "NumberOfFrames", 1)
        frames = frames if stated is None else max(frames, int(stated.item()))
    dataset.add_new(_NUMBER_OF_FRAMES, "IS", frames)
    dataset.update(_GREY)
    return dataset


def check_codestreams(dataset: Dataset) -> None:
    """Raise unless the compressed frames are of the size that the header states.

    A decoder allocates whatever the compressed data claims.
    """
    syntax, shape = dataset.file_meta.TransferSyntaxUID, (dataset.Rows, dataset.Columns)
    check_image_size(*shape)
    if not syntax.is_compressed or syntax == uid.RLELossless:
        return
    count = int(dataset.get("NumberOfFrames") or 1)
    for stream in generate_frames(dataset.PixelData, number_of_frames=count):
        if syntax in uid.JPEG2000TransferSyntaxes:
            claims = get_parameters(stream)
            claimed = claims["rows"], claims["columns"], claims["samples_per_pixel"]
        else:
            claimed = jpeg_size(stream)
        if claimed != (*shape, dataset.SamplesPerPixel):
            raise ValueError("the compressed image has another size than its header says")


def _to_hu(stored: Array, frame: Frame, dataset: Dataset) -> Array:
    hu = stored.astype(np.float32)
    hu *= frame.slope
    hu += frame.intercept_hu
    # A padding value of 0 is air already, or else water that was wrongly declared padding.
    padding = get_optional(dataset, "PixelPaddingValue")
    if padding and isinstance(padding, int):
        limit = get_optional(dataset, "PixelPaddingRangeLimit")
        limits = np.array([padding, limit if limit and isinstance(limit, int) else padding])
        # Writers mix up US and SS here, so read the bits as the pixels' own are read.
        low, high = np.sort(limits.astype(stored.dtype))
        if high * frame.slope + frame.intercept_hu > LOWEST_HU:
            hu[(stored >= low) & (stored <= high)] = LOWEST_HU
    return np.rint(hu.clip(LOWEST_HU, np.iinfo(np.int16).max, out=hu), out=hu).astype(np.int16)
