"""Reading the config file."""

from pathlib import Path

from dicomnode.config.accepted import with_accepted_model
from dicomnode.config.schema import Config
from dicomnode.config.toml_file import TomlFile
from inference.errors import Code, Refusal


def read_config(path: Path, *, quick: bool = False) -> Config:
    """Read a config file and its templates, or refuse. `quick` skips checking DICOM keywords.

    A model that the node has learned, once it is accepted, stands in for the file's first model.
    """
    return with_accepted_model(read_written_config(path, quick=quick))


def read_written_config(path: Path, *, quick: bool = False) -> Config:
    """Read a config file as it is written, without any accepted model."""
    try:
        return parse_config(path.read_text(encoding="utf-8-sig"), path, quick=quick)
    except OSError as error:
        fault = f"{error.strerror}. Give --config, or set DICOMNODE_CONFIG"
    except UnicodeDecodeError:
        fault = "save the file as UTF-8"
    raise Refusal(Code.INVALID_CONFIG, f"{path}: {fault}.")


def parse_config(text: str, path: Path, *, quick: bool = False) -> Config:
    """Parse the text of the config at `path`, or refuse it."""
    return TomlFile(path, text).validate(Config, quick=quick)
