import numpy as np
import pytest
import torch

from finetune.adapt.adapter import training_case
from finetune.adapt.tuning import FineTuner
from finetune.nnunet.importing import import_model
from finetune.nnunet.results import ImportOptions
from finetune.nnunet.trainable import TrainableNnUnet
from inference.image.geometry import Geometry, Volume
from inference.image.mask import Mask, dice
from inference.model.device import Device
from inference.model.manifest import read_graph
from inference.onnx.networks import open_network
from inference.pipeline.model import Model
from inference.pipeline.nnunet import NnUnetRunner
from tests.finetune.nnunet.folders import dataset, plans, write_results


def imported(tmp_path, orientation):
    own = plans(transpose=(1, 2, 0), spacing=[7.0, 9.0, 8.0], patch_size=[24, 16, 20])
    write_results(tmp_path / "in", own, dataset("ab"), 3)
    manifest = import_model(
        [tmp_path / "in"], tmp_path / "m", "m", ImportOptions(orientation=orientation)
    )
    return manifest.segmenter.parts[0].model_copy(update={"mirror_axes": ()})


@pytest.mark.parametrize("orientation", ["RAS", "PIL"])
def test_training_sees_the_network_as_serving_does(tmp_path, orientation):
    part = imported(tmp_path, orientation)
    network = TrainableNnUnet(tmp_path / "m", part).eval()
    design = network.design
    hu = np.random.default_rng(0).uniform(-300, 600, design.window_zyx).astype(np.float32)
    grid = Geometry.regular([0, 0, 0], np.diag(design.spacing_zyx_mm)[:, ::-1], hu.shape)
    graph = read_graph(tmp_path / "m", part.graphs[0])
    runner = NnUnetRunner([open_network(graph, Device.CPU_FLOAT32)], part)
    served = runner.draw(Volume(hu, grid), np.zeros(3))
    labels = network(torch.from_numpy(hu)[None, None])[0].argmax(0).numpy()
    assert served
    for name, mask in served.items():
        assert dice(mask, Mask.of(labels == "_ab".index(name))) > 0.99


def test_an_imported_model_learns_a_patient(tmp_path, head):
    imported(tmp_path, "RAS")
    masks = {"a": Mask.of((head.hu > -300) & (head.hu < 200)), "b": Mask.of(head.hu >= 200)}
    case = training_case(head, masks, {"a", "b"}, tmp_path / "case")
    FineTuner(tmp_path / "m", tmp_path / "t", tmp_path, [case], torch.device("cpu"), 120, id).tune()
    before, after = (
        dice(Model(tmp_path / name, Device.CPU).segment(head).masks.get("a"), masks["a"])
        for name in "mt"
    )
    assert after > max(before + 0.1, 0.7)
