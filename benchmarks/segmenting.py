"""Volume to masks: the starter by stage, imported weights beside nnU-Net, CUDA beside PyTorch."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from nnunetv2.inference import predict_from_raw_data as serving
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from benchmarks.sizes import SHARP, TEN_TIMES, resized, size_of
from benchmarks.timing import REPEATS, Row, seconds
from finetune.nnunet import results
from finetune.nnunet.importing import import_model
from finetune.train.export import load_network
from inference.image.geometry import Array, Geometry, Volume
from inference.image.gridded_masks import GriddedMasks
from inference.image.mask import Mask
from inference.image.parallel import available_cores
from inference.io import nifti
from inference.model.device import Device
from inference.model.manifest import STARTER_MODEL, read_graph, read_manifest
from inference.onnx.networks import open_network
from inference.onnx.sessions import to_device
from inference.onnx.sliding_window import SlidingWindow
from inference.pipeline import nnunet, nnunet_labels
from inference.pipeline.model import Model
from inference.pipeline.prepared_scan import prepare_scan
from tests.finetune.nnunet import folders
from tests.rig.cts import on_grid, read

Stages = dict[str, list[tuple[Any, str]]]

_IMPORTED: Stages = {
    "resampling": [(nnunet, "resample"), (nnunet, "resized")],
    "networks and their sum": [(SlidingWindow, "predict")],
    "labels": [(nnunet, "to_label_map"), (nnunet_labels.LabelMap, "mask"), (GriddedMasks, "on")],
}
PREDICTOR_STAGES: Stages = {
    "resampling": [(serving.PreprocessAdapterFromNpy, "__next__")],
    "network": [(serving.nnUNetPredictor, "predict_logits_from_preprocessed_data")],
    "labels": [(serving, "convert_predicted_logits_to_segmentation_with_correct_shape")],
}


def rows(ct: Path, rtstruct: Path, work: Path, nnunet: Path | None = None) -> Iterator[Row]:
    """`nnunet` is a results folder, trained on LPS files unless its reader reorients them."""
    volume, _ = read(ct)
    model = Model(STARTER_MODEL, Device.AUTO)
    model.segment(volume)
    yield _starter(model, volume)
    in_full_precision = Model(STARTER_MODEL, Device.CPU_FLOAT32)
    in_full_precision.segment(volume)
    yield _starter(in_full_precision, volume)
    for times in TEN_TIMES, SHARP:
        yield _starter(model, resized(volume, times))
    with redirect_stdout(sys.stderr):
        row = _imported(volume, work / "segmenting", nnunet)
    yield row
    yield _network_on_cuda(model)


@contextmanager
def timed(stages: Stages) -> Iterator[Counter[str]]:
    """The seconds spent within each stage's functions."""
    spent_s = Counter(dict.fromkeys(stages, 0.0))

    def watched(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            answer = function(*arguments, **options)
            spent_s[stage] += time.perf_counter() - start
            return answer

        return call

    with ExitStack() as patches:
        for stage, places in stages.items():
            for owner, name in places:
                patches.enter_context(
                    patch.object(owner, name, watched(stage, getattr(owner, name)))
                )
        yield spent_s


def new_predictor(**options: Any) -> serving.nnUNetPredictor:
    torch.set_num_threads(available_cores())
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return serving.nnUNetPredictor(device=device, allow_tqdm=False, **options)


def _listed(spent_s: Counter[str], runs: int = 1) -> str:
    return ", ".join(f"{stage} {time_s / runs:.2f} s" for stage, time_s in spent_s.items())


def _starter(model: Model, volume: Volume) -> Row:
    spent_s = Counter[str]()

    def segment() -> None:
        with prepare_scan(volume) as prepared:
            model.segment_prepared(prepared)
        spent_s.update(prepared.stopwatch.timings)

    total_s = seconds(segment)
    work = f"Volume to masks, starter, {size_of(volume)}, on {model.device}"
    return Row(work, total_s, note=_listed(spent_s, REPEATS))


def _imported(volume: Volume, work: Path, root: Path | None) -> Row:
    folder = results.find_configurations(root)[0] if root else _untrained(work / "results")
    reorients = "WithReorient" in (folder / "plans.json").read_text()
    choices = results.ImportOptions(orientation=None if reorients else "LPS")
    (part,) = import_model([folder], work / "model", "peer", choices).segmenter.parts
    grid = Geometry.upright(volume.geometry.bounds_mm(), volume.geometry.spacing_xyz_mm[::-1])
    nifti.write_volume(work / "ct.nii", on_grid(volume, grid).hu.round().astype(np.int16), grid)
    volume = nifti.read_volume(work / "ct.nii")
    folds = [Path(graph.file).stem.split("fold_")[1] for graph in part.graphs]
    theirs, their_s, their_stages_s = _nnunets_labels(folder, folds, work)

    model, drawn = Model(work / "model", Device.AUTO), {}
    draw = nnunet.NnUnetRunner.draw
    # The labels are compared before the checks withhold any.
    keeping = patch.object(nnunet.NnUnetRunner, "draw", lambda *a: drawn.update(draw(*a)) or drawn)
    with keeping, timed(_IMPORTED) as spent_s:
        our_s = seconds(partial(model.segment, volume), 1)
    notes = (
        "" if root else "random weights, which draw everywhere, so that no window is skipped",
        f"{len(folds)} fold(s), {2 ** len(part.mirror_axes)} mirroring(s), "
        f"{available_cores()} threads",
        _agreement(drawn, part.organs, theirs),
        f"ours: {_listed(spent_s)}",
        f"theirs: {_listed(their_stages_s)}",
    )
    work_done = f"Volume to masks, imported nnU-Net weights, on {model.device}"
    return Row(work_done, our_s, {"nnU-Net": their_s}, "; ".join(filter(None, notes)))


def _nnunets_labels(
    folder: Path, folds: list[str], work: Path
) -> tuple[Array, float, Counter[str]]:
    predictor = new_predictor()
    # Its search for the trainer imports torchvision; all that we can import build the same network.
    with patch.object(serving, "recursive_find_trainer_class_by_name", lambda _: nnUNetTrainer):
        predictor.initialize_from_trained_model_folder(str(folder), use_folds=folds)
    reader = predictor.plans_manager.image_reader_writer_class()
    image, properties = reader.read_images([str(work / "ct.nii")])
    predictor.predict_single_npy_array(image[:, :16, :64, :64], dict(properties))
    found = []
    with timed(PREDICTOR_STAGES) as spent_s:
        total_s = seconds(
            lambda: found.append(predictor.predict_single_npy_array(image, properties)), 1
        )
    reader.write_seg(found[0], str(work / "theirs.nii"), properties)
    return nifti.read_volume(work / "theirs.nii").hu, total_s, spent_s


def _agreement(masks: dict[str, Mask], organs: dict[str, tuple[int, ...]], theirs: Array) -> str:
    ours = np.zeros_like(theirs)
    for name, mask in masks.items():
        ours[mask.box][mask.voxels] = organs[name][0]
    equal = ours == theirs
    foreground = equal[(ours > 0) | (theirs > 0)]
    return f"{equal.mean():.3%} of labels equal, and {foreground.mean():.2%} of the foreground's"


def _untrained(folder: Path) -> Path:
    """The network that nnU-Net plans for OpenKBP's seven organs when it is to run on a CPU."""
    plans = folders.plans(spacing=[2.5, 3.9, 3.9], patch_size=[32, 32, 56])
    plans["configurations"]["base"]["architecture"]["arch_kwargs"] |= {
        "n_stages": 4,
        "features_per_stage": [32, 64, 128, 256],
        "kernel_sizes": [[3] * 3] * 4,
        "strides": [[1] * 3, *[[2] * 3] * 3],
        "n_conv_per_stage": [2] * 4,
        "n_conv_per_stage_decoder": [2] * 3,
    }
    return folders.write_results(folder, plans, folders.dataset("abcdefg"), 8)


def _network_on_cuda(model: Model) -> Row:
    work = "The starter's segmenter alone, on the CUDA provider"
    if model.device is not Device.CUDA or not torch.cuda.is_available():
        return Row(work, None, note=model.why_not_gpu or "PyTorch finds no GPU")
    return Row(work, *network_times_s(Device.CUDA), "each from and to host memory")


def network_times_s(device: Device) -> tuple[float, dict[str, float]]:
    stage = read_manifest(STARTER_MODEL).segmenter
    hu = np.random.default_rng(0).normal(0, 300, stage.design.window_zyx).astype(np.float32)
    served = open_network(read_graph(STARTER_MODEL, stage.graphs[0]), device)
    network = load_network(STARTER_MODEL, stage).to(device.value).eval()
    torch.backends.cudnn.benchmark = True

    def ours() -> Array:
        return served(to_device(hu[None, None], device)).numpy()

    def theirs() -> Array:
        with torch.inference_mode(), torch.autocast(device.value):
            return network(torch.from_numpy(hu)[None, None].to(device.value)).float().cpu().numpy()

    theirs()
    return seconds(ours, 9), {"PyTorch with autocast": seconds(theirs, 9)}
