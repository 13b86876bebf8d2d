"""A pydicom decoder plugin for JPEG 2000 and JPEG-LS that lets other threads run.

pydicom's own plugins wrap the same OpenJPEG and CharLS, but hold the interpreter's lock.
"""

from collections.abc import Callable

import imagecodecs
from pydicom import uid
from pydicom.pixels.decoders.base import DecodeRunner, get_decoder

from dicomnode.dicom.ct import suitability
from inference.image.geometry import Array

_NAME = "imagecodecs"
_DECODERS: dict[str, Callable[[bytes], Array]] = {
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, imagecodecs.jpeg2k_decode),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
}


def plugin_for(syntax: str) -> str:
    """Name the plugin for a transfer syntax, or return "" to leave the choice to pydicom."""
    return _NAME if syntax in _DECODERS else ""


def is_available(syntax: str) -> bool:
    """Tell pydicom whether this plugin decodes a transfer syntax."""
    return syntax in _DECODERS


def decode_frame(codestream: bytes, runner: DecodeRunner) -> bytearray:
    """Decode one frame for pydicom, which then mends any sign that the codestream has wrong."""
    pixels = _DECODERS[runner.transfer_syntax](codestream)
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    return bytearray(pixels.data)


for _syntax in suitability.READABLE_SYNTAXES:
    if is_available(_syntax):
        get_decoder(_syntax).add_plugin(_NAME, (__name__, decode_frame.__name__))
