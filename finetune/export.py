"""Between PyTorch and a model folder. The ONNX graph is the only copy of the weights."""

import hashlib
import logging
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper
from onnxscript.optimizer import remove_unused_nodes

from finetune.network import UNet
from inference.manifest import Manifest, Stage, read_graph


def export(network: UNet, window_zyx: tuple[int, int, int], path: Path) -> str:
    """Write the graph for one fixed window, check it against PyTorch, and return its hash."""
    network.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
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
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(None, {"hu": hu.numpy()})[0], expected, 1e-2, 1e-2)
    path.write_bytes(graph)
    return hashlib.sha256(graph).hexdigest()


def load_network(folder: Path, manifest: Manifest, stage: Stage) -> UNet:
    """The network of a model folder, ready to train on."""
    stored = onnx.load_from_string(read_graph(folder, stage)).graph.initializer
    weights = {t.name: torch.from_numpy(numpy_helper.to_array(t).copy()) for t in stored}
    network = UNet(stage.widths, len(manifest.organs))
    names = [name for name in network.state_dict() if not name.endswith("num_batches_tracked")]
    network.load_state_dict({name: weights[name] for name in names})
    return network
