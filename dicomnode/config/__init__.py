"""The configuration file. `etc/dicomnode.toml` describes every key."""

from dicomnode.config.reading import read_config
from dicomnode.config.sections import HotFolder, Node, OutFolder, Peer, Role, Route
from dicomnode.config.values import model_folder
from dicomnode.config.whole import Config

__all__ = [
    "Config",
    "HotFolder",
    "Node",
    "OutFolder",
    "Peer",
    "Role",
    "Route",
    "model_folder",
    "read_config",
]
