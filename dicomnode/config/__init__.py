"""The configuration file. `etc/dicomnode.toml` describes every key."""

from dicomnode.config.load import read_config, read_written_config
from dicomnode.config.schema import Config
from dicomnode.config.sections import HotFolder, NodeSettings, OutFolder, Peer, Role, Route
from dicomnode.config.types import model_folder

__all__ = [
    "Config",
    "HotFolder",
    "NodeSettings",
    "OutFolder",
    "Peer",
    "Role",
    "Route",
    "model_folder",
    "read_config",
    "read_written_config",
]
