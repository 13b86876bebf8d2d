"""A GPU is simulated here. See test_networks.py for the test of a real one."""

import subprocess
import sys
from pathlib import Path

import pytest

from dicomnode.admin.check_model import check_model
from dicomnode.qa import device_check
from dicomnode.qa.device_check import open_proven_model
from inference.errors import Code, Refusal
from inference.io import nifti
from inference.model.device import Device
from tests.rig.gpu import SimulatedGpu, plug_in_card
from tests.rig.listeners import Webhook
from tests.rig.node import Node
from tests.rig.toy import phantom


@pytest.fixture(autouse=True)
def _phantom_for_a_head(monkeypatch, tmp_path):
    volume = phantom()
    nifti.write_volume(tmp_path / "head.nii", volume.hu, volume.geometry)
    monkeypatch.setattr(device_check, "AVERAGE_HEAD", tmp_path / "head.nii")


def test_a_gpu_that_draws_what_the_cpu_does_is_used(monkeypatch, tmp_path, toy):
    SimulatedGpu().install(monkeypatch, tmp_path / "pci")
    model = open_proven_model(Path(toy), Device.AUTO)
    assert (model.device, model.why_not_gpu) == (Device.CUDA, "")


@pytest.mark.parametrize(
    ("gpu", "why"),
    [
        ({"room": 0}, "Failed to allocate memory for requested buffer"),
        ({"room": 1}, "Failed to allocate memory for requested buffer"),
        ({"shift": 1}, "the GPU's masks differ from the CPU's: Bone_Mandible at Dice 0."),
        ({"error": float("nan")}, "the GPU's masks differ from the CPU's"),
    ],
)
def test_a_gpu_that_is_full_or_wrong_is_left_and_the_cause_is_given(
    monkeypatch, tmp_path, toy, gpu, why
):
    SimulatedGpu(**gpu).install(monkeypatch, tmp_path / "pci")
    model = open_proven_model(Path(toy), Device.AUTO)
    assert model.device is Device.CPU and model.why_not_gpu.startswith(why)
    assert len(model.segment(phantom()).masks) == 5
    with pytest.raises(Refusal, match=why) as refused:
        open_proven_model(Path(toy), Device.CUDA)
    assert refused.value.code is Code.NO_GPU
    with pytest.raises(Refusal, match=f"(?s)is not used: {why}.*driver 580"):
        check_model(Node(tmp_path, 1, device="auto").config.node, Path(toy), benchmark=True)


class NodeWithCard(Node):
    """It sees the folder `pci` in place of the machine's PCI devices, and no CUDA device."""

    def start(self):
        script = 'mount --bind "$0" /sys/bus/pci/devices && CUDA_VISIBLE_DEVICES= exec "$@"'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
        command += [self.path.parent / "pci", sys.executable, "-m", "dicomnode", "serve"]
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen([*command, "--config", self.path], stderr=log)


def test_a_gpu_that_is_installed_and_unused_degrades_health_until_the_cpu_is_chosen(tmp_path, toy):
    plug_in_card(tmp_path / "pci")
    with Webhook() as hook:
        extra = f"[notify]\nwebhook = '{hook.url}'"
        with NodeWithCard(tmp_path, 1, extra=extra, model=toy, device="auto") as node:
            (notice,) = node.until(lambda: hook.messages)
            status = node.status()
            assert (notice["kind"], status["health"]) == ("gpu-unused", "degraded")
            assert status["why_not_gpu"] in status["problems"][0]
            node.path.write_text(node.path.read_text().replace('"auto"', '"cpu"'))
            assert node.command("reload").returncode == 0
            node.until(lambda: node.status()["health"] == "up")
