"""The systemd units, what `serve` tells systemd, and `check`."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.rig.listeners import Webhook
from tests.rig.node import PATIENCE_S, Node, Tps


@pytest.fixture
def units(tmp_path):
    """`verify` wants the programs to exist."""
    for unit in (ROOT / "systemd").iterdir():
        text = unit.read_text().replace("/opt/dicomnode/bin", str(Path(sys.executable).parent))
        (tmp_path / unit.name).write_text(text)
    return sorted(tmp_path.iterdir())


def test_the_units_pass_systemds_own_checks(tool, units):
    def analyze(*arguments):
        return subprocess.run([tool("systemd-analyze"), *arguments], capture_output=True, text=True)

    verdict = analyze("verify", *units)
    assert len(units) == 3 and (verdict.returncode, verdict.stdout + verdict.stderr) == (0, "")
    for unit in units:
        if unit.name == "dicomnode-gpu.service":
            continue
        assert "dicomnode-gpu.service" in unit.read_text().partition("After=")[2].splitlines()[0]
        exposure = analyze("security", "--offline=true", "--threshold=25", unit)
        assert exposure.returncode == 0, exposure.stdout


def test_systemd_hears_that_the_node_is_ready_alive_and_stopping(tmp_path, toy):
    node, address = Node(tmp_path, 1, model=toy), f"dicomnode-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{address}")
        manager.settimeout(PATIENCE_S)
        node.start(env=os.environ | {"NOTIFY_SOCKET": f"@{address}"})
        try:
            assert manager.recv(99) == b"READY=1"
            socket.create_connection(("127.0.0.1", node.port)).close()
            assert manager.recv(99) == b"WATCHDOG=1"
        finally:
            node.process.terminate()
        while (message := manager.recv(99)) == b"WATCHDOG=1":
            pass
    assert (message, node.process.wait(60)) == (b"STOPPING=1", 0)


def test_check_passes_what_works_and_names_what_does_not(tmp_path):
    (tmp_path / "share").mkdir()
    with Tps() as tps, Webhook() as hook:
        extra = f"[[out_folders]]\nname = 'OUT'\npath = 'share'\n[notify]\nwebhook = '{hook.url}'"
        node = Node(tmp_path, tps.port, extra=extra)
        passed = node.command("check", "--notify", "--benchmark")
    assert passed.returncode == 0 and "30 structures" in passed.stdout, passed.stdout
    assert re.search(r"^ +segmenter +\d\.\d\d s +\d+\.\d\d s$", passed.stdout, re.MULTILINE)
    assert re.search(r"lowest Dice is (0\.9|1\.0)", passed.stdout)
    assert [message["kind"] for message in hook.messages] == ["test"]

    shutil.rmtree(tmp_path / "share")
    node = Node(tmp_path, tps.port, extra=f"{extra}\n[limits]\nreserve_mb = 1e12", model="absent")
    with socket.create_server(("127.0.0.1", node.port)):
        failed = node.command("check", "--notify")
    subjects = [line[5:].split(":")[0] for line in failed.stdout.splitlines() if line[:4] == "FAIL"]
    assert failed.returncode == 1
    assert subjects == [
        "config",
        "disk",
        "ports",
        "model absent",
        "peer TPS",
        "folder OUT",
        "notices",
    ]
