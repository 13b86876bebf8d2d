"""Between PyTorch and a model folder. The ONNX graph is the only copy of the weights."""

import logging
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnxscript.optimizer import remove_unused_nodes
from torch import nn

from finetune.networks import build
from inference.model.device import Device
from inference.model.manifest import Graph, NetworkDesign, Stage, read_graph, write_graph
from inference.onnx.networks import open_network
from inference.onnx.sessions import to_device


def export(network: nn.Module, window_zyx: tuple[int, ...], path: Path) -> Graph:
    """Write the graph for one fixed window, and check it against PyTorch."""
    network.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    # Training is over, and the node may need the GPU's memory.
    torch.cuda.empty_cache()
    hu = torch.randn(1, 1, *window_zyx, generator=torch.Generator().manual_seed(0)) * 300
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        # Unoptimised, the weights keep their names and batch norm can be trained on.
        program = torch.onnx.export(
            network,
            (hu,),
            input_names=["hu"],
            output_names=["logits"],
            opset_version=18,
            optimize=False,
            verbose=False,
        )
    if program is None:
        raise RuntimeError("PyTorch returned no ONNX program.")
    # The exporter invents a zero bias for a convolution without one, in a shape that cannot run.
    for node in program.model.graph:
        if node.op_type in ("Conv", "ConvTranspose") and any(
            value and not value.is_initializer() for value in node.inputs[2:]
        ):
            node.resize_inputs(2)
    remove_unused_nodes(program.model)
    model = program.model_proto
    # The exporter's notes hold the source paths of the machine that trained.
    onnx.helper.set_model_props(model, {})
    for part in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.input):
        part.ClearField("metadata_props")
    graph = model.SerializeToString()
    with torch.no_grad():
        expected = network(hu).numpy()
    served = open_network(graph, Device.CPU_FLOAT32)(to_device(hu.numpy(), Device.CPU)).numpy()
    # Slice by slice, because the comparison makes several copies of what it is given.
    for ours, theirs in zip(served[0], np.moveaxis(expected[0], 0, -1), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-2, 1e-2)
    return write_graph(path, graph)


def replace_weights(network: nn.Module, folder: Path, graph: Graph, path: Path) -> Graph:
    """Write a graph with the weights of `network`, which was loaded from it and trained on.

    This takes a hundredth of the time of an export.
    """
    weights = network.to("cpu").state_dict()
    torch.cuda.empty_cache()
    model = onnx.load_from_string(read_graph(folder, graph))
    for stored in model.graph.initializer:
        if stored.name in weights:
            stored.CopyFrom(numpy_helper.from_array(weights[stored.name].numpy(), stored.name))
    return write_graph(path, model.SerializeToString())


def read_weights(folder: Path, graph: Graph) -> dict[str, torch.Tensor]:
    """Return a graph's weights under their PyTorch names."""
    stored = onnx.load_from_string(read_graph(folder, graph)).graph.initializer
    return {one.name: torch.from_numpy(numpy_helper.to_array(one).copy()) for one in stored}


def load_network(
    folder: Path, stage: Stage, design: NetworkDesign | None = None, fold: int = 0
) -> nn.Module:
    """Return a network of a model folder, ready to train on.

    `design` may differ from the stage's in its channels; new ones start untrained.
    """
    design = design or stage.design
    stored = read_weights(folder, stage.graphs[fold % len(stage.graphs)])
    network = build(design)
    old, new = stage.design.channels, design.channels
    # The graph has one name for a tensor that has several, and lacks those that only train.
    for name, tensor in network.state_dict().items():
        if name not in stored:
            continue
        values = stored[name]
        if name.startswith("head.") or ".seg_layers." in name:
            background = len(values) - len(old)
            tensor[:background] = values[:background]
            for channel in set(old) & set(new):
                tensor[background + new.index(channel)] = values[background + old.index(channel)]
        else:
            tensor.copy_(values)
    return network
