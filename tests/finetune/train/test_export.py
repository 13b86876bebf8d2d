from pathlib import Path

import pytest
import torch

import finetune
from finetune.networks import build
from finetune.train.export import export, load_network, replace_weights
from inference.model.manifest import Stage, read_graph
from tests.finetune.plans import design
from tests.rig.precisions import assert_runs_in_every_precision

CHANNELS = [("Brainstem",), ("Larynx",)]
RANGE = {"range_hu": (-100, 300)}
DESIGNS = {
    "unet": design(CHANNELS),
    "densenet": design(CHANNELS, network="densenet", widths=(4, 2), **RANGE),
    "residual-unet": design(CHANNELS, network="residual-unet", widths=(4, 4, 8), **RANGE),
    "plain-unet": design(CHANNELS, network="plain-unet", widths=(4, 4, 8), **RANGE),
}
HU = torch.randn(1, 1, 16, 16, 16, generator=torch.Generator().manual_seed(1)) * 200


@pytest.fixture(scope="module", params=DESIGNS)
def exported(request, tmp_path_factory):
    own, folder = DESIGNS[request.param], tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    network = build(own)
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            tensor += torch.rand_like(tensor) * 0.02
    graph = export(network, own.window_zyx, folder / "graph.onnx")
    return network, folder, Stage(design=own, graphs=(graph,), steps=0)


def test_the_graph_gives_back_the_network(exported):
    network, folder, stage = exported
    torch.testing.assert_close(load_network(folder, stage).eval()(HU), network(HU), rtol=0, atol=0)


def test_old_organs_keep_their_weights_when_a_new_one_comes_before_them(exported):
    network, folder, stage = exported
    wider = stage.design.model_copy(update={"channels": (("Bone_Mandible",), *CHANNELS[::-1])})
    loaded = load_network(folder, stage, wider).eval()
    # In a softmax, the new organ is here and there the nearest rival.
    assert torch.isclose(loaded(HU)[:, [2, 1]], network(HU), atol=1e-4).float().mean() > 0.98


def test_the_graph_runs_in_every_precision(exported):
    network, folder, stage = exported
    expected = network(HU).detach().numpy()
    assert_runs_in_every_precision(read_graph(folder, stage.graphs[0]), HU.numpy(), expected)


def test_a_graph_with_replaced_weights_computes_what_the_trained_network_does(exported):
    _, folder, stage = exported
    network = load_network(folder, stage).eval()
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            tensor *= 0.8 + 0.4 * torch.rand_like(tensor)
    graph = replace_weights(network, folder, stage.graphs[0], folder / "trained.onnx")
    expected = network(HU).detach().numpy()
    assert_runs_in_every_precision(read_graph(folder, graph), HU.numpy(), expected)


def test_the_graph_holds_no_path_of_the_training_machine(exported):
    _, folder, _ = exported
    assert bytes(Path(finetune.__file__).parent) not in (folder / "graph.onnx").read_bytes()
