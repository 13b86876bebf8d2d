import ctypes
import os
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest

from dicomnode.qa.commissioning.positions import stored_as
from dicomnode.qa.device_check import compare_with_cpu
from inference.errors import Code, Refusal
from inference.image.gridded_masks import GriddedMasks
from inference.image.mask import dice
from inference.model.device import Device
from inference.model.manifest import STARTER_MODEL, read_graph, read_manifest
from inference.onnx import gpu, sessions
from inference.onnx.networks import HalfNetwork, open_network
from inference.pipeline.model import Model
from inference.pipeline.stage import StageRunner
from tests.rig.cts import read
from tests.rig.gpu import plug_in_card


def test_the_fastest_precision_draws_a_real_ct_as_full_precision_does(engine, data):
    volume, _ = read(data / "planning-ct/ct")
    fast = engine.segment(volume).masks
    full = Model(STARTER_MODEL, Device.CPU_FLOAT32).segment(volume).masks
    assert fast.keys() == full.keys() and len(full) == 30
    for name, mask in full.items():
        least = 0.99 if mask.volume_ml(volume.geometry) > 5 else 0.9
        assert dice(mask, fast[name]) >= least, name


def test_a_real_ct_gives_the_very_same_organs_however_it_is_stored(engine, data):
    volume, _ = read(data / "same-patient/planning_ct")
    first, turned = (stored_as(volume, position) for position in ("HFS", "FFDR"))
    expected = engine.segment(first).masks
    masks = GriddedMasks(turned.geometry, engine.segment(turned).masks).on(first.geometry)
    del expected["Body"]
    assert min(dice(mask, masks[name]) for name, mask in expected.items()) > 0.9999


def test_half_precision_draws_what_full_precision_does(head):
    locator = read_manifest(STARTER_MODEL).locator
    graph = read_graph(STARTER_MODEL, locator.graphs[0])
    full, half = (
        StageRunner([network], locator.design, (3, 3, 3))
        .draw_within(head, head.geometry.bounds_mm(), {})
        .on(head.geometry)
        for network in (open_network(graph, Device.CPU_FLOAT32), HalfNetwork(graph, Device.CPU))
    )
    assert len(full) >= 5 and full.keys() == half.keys()
    assert min(dice(mask, half[name]) for name, mask in full.items()) >= 0.99


def test_a_processor_without_avx512_or_bfloat16_draws_too(toy):
    program = (
        "import pathlib, sys; from tests.rig.toy import phantom;"
        "from inference.pipeline.model import Device, Model;"
        "print(len(Model(pathlib.Path(sys.argv[1]), Device.CPU).segment(phantom()).masks))"
    )
    environment = os.environ | {
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    assert subprocess.check_output([sys.executable, "-c", program, toy], env=environment) == b"5\n"


def test_cuda_draws_what_the_cpu_does():
    if not gpu.has_nvidia_card() or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        pytest.skip("there is no NVIDIA GPU")
    # With a GPU that does not work, or the `cpu` extra, this fails and says why.
    assert not compare_with_cpu(Model(STARTER_MODEL, Device.CUDA)).faults


def test_without_cuda_auto_says_why_and_cuda_is_refused(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    model = Model(STARTER_MODEL, Device.AUTO)
    assert (model.device, model.why_not_gpu) == (Device.CPU, "onnxruntime-gpu is not installed")
    with pytest.raises(Refusal, match="driver 580") as refused:
        Model(STARTER_MODEL, Device.CUDA)
    assert refused.value.code is Code.NO_GPU


def test_a_missing_driver_or_library_is_named(monkeypatch, toy):
    def load(name):
        raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [sessions.CUDA_PROVIDER])
    monkeypatch.setattr(sessions, "_open_shared_arena", lambda _: sessions._load_cuda_libraries())
    monkeypatch.setattr(ctypes, "CDLL", load)
    with pytest.raises(Refusal, match=r"driver is not installed.*libcuda"):
        Model(Path(toy), Device.CUDA)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: None)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcublas.so"))
    with pytest.raises(Refusal, match="Failed to load libcublas"):
        Model(Path(toy), Device.CUDA)


def test_only_an_nvidia_graphics_card_counts_as_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu, "PCI_DEVICES", tmp_path)
    plug_in_card(tmp_path, vendor="0x8086")
    plug_in_card(tmp_path, kind="0x020000")
    assert not gpu.has_nvidia_card()
    plug_in_card(tmp_path)
    assert gpu.has_nvidia_card()
