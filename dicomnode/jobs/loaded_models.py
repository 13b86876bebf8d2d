"""The general models that a worker keeps loaded."""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from dicomnode.config import Config
from dicomnode.config.template import ModelList
from inference.model.device import Device
from inference.pipeline.model import Model
from inference.pipeline.model_set import ModelSet


class LoadedModels:
    """Every model of the config and its templates. Hold `lock` to run any of them.

    A network has one set of buffers, and the jobs run in several threads.
    """

    def __init__(self, config: Config, open_model: Callable[[Path, Device], Model] = Model) -> None:
        device = config.node.device
        self._loaded = {folder: open_model(folder, device) for folder in config.model_folders}
        self.lock = threading.Lock()

    @property
    def why_not_gpu(self) -> str:
        """Why one of them runs on the CPU though a GPU was wanted; empty if none does."""
        return ModelSet(list(self._loaded.values())).why_not_gpu

    def of(self, models: ModelList) -> ModelSet:
        """Return some of them as a set that shares out the organs."""
        return model_set(models, self._loaded)


def model_set(models: ModelList, loaded: Mapping[Path, Model]) -> ModelSet:
    """Put together the set that `models` describes, of models that are loaded already."""
    chosen = {organ: loaded[folder] for organ, folder in models.chosen}
    return ModelSet([loaded[folder] for folder in dict.fromkeys(models.folders)], chosen)
