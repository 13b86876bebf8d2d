"""Runs every command once, and prints their names as JSON.

    python -m tests.rig.every_command FOLDER

It is for a network namespace of its own, whose loopback device it brings up.
"""

import fcntl
import json
import os
import shutil
import socket
import struct
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

from typer.testing import CliRunner

from dicomnode import cli
from finetune import cli as finetune_cli
from inference.errors import Refusal
from tests.faults.clinician import approve, await_models, start_sidecar
from tests.finetune.nnunet.folders import dataset, plans, write_results
from tests.finetune.phantom import write_case
from tests.rig.cts import save
from tests.rig.listeners import Mailbox, Webhook
from tests.rig.node import HOST, Node, Tps, free_port
from tests.rig.query_retrieve import ScriptedArchive, approved_case, peer_table
from tests.rig.toy import toy_ct, toy_model

SET_INTERFACE_FLAGS, UP_AND_LOOPBACK = 0x8914, 0x9
EXTRA = """may_sign_off = true
[notify]
webhook = "{hook}"
email_to = "physics@example.org"
smtp_host = "127.0.0.1"
smtp_port = {smtp}
smtp_security = "none"
[metrics]
port = {metrics}
[web]
port = {web}
"""
ran = set()


def run(command, *arguments, app=cli.app, exit_code=0):
    words = [*command.split(), *map(str, arguments)]
    password = "a long password\n"
    result = CliRunner().invoke(app, words, input=password, catch_exceptions=False)
    assert result.exit_code == exit_code, (words, result.output)
    ran.add(f"{'dicomnode' if app is cli.app else 'finetune'} {command}")


def use_node(node, tps, ports):
    os.environ["DICOMNODE_CONFIG"] = str(node.path)
    node.send(ct := toy_ct())
    node.reaches(ct, "delivered")
    approve(node, tps.stored[0])
    await_models(node, 1)
    for port, page in (ports["metrics"], "metrics"), (ports["web"], "login"):

        def answers(url=f"http://{HOST}:{port}/{page}"):
            with suppress(OSError), urllib.request.urlopen(url):
                return True

        node.until(answers)
    run("check", "--notify")
    for command in "status", "audit", "monitor", "jobs list", "patients list", "patients audit":
        run(command)
    run("patients export", "cases")
    run("sign-off", "cases")
    for command in "jobs show", "jobs resend", "jobs retry", "jobs force", "force":
        run(command, 1)
    Path("list.csv").write_text("P1")
    run("fetch", "--from", "ARCHIVE", "--patients", "list.csv", "--output", "from-archive")
    run("reload")
    run("backup", "backup")
    ran.add("dicomnode serve")


def use_stopped_node(node):
    run("jobs retry", 1)
    run("jobs cancel", 1)
    run("patients withdraw", 1)
    run("patients restore", 1)
    run("patients roll-back", "SECRET-ID")
    for command in "users add", "users password", "users remove":
        run(command, "marie")
    run("users list")
    for seed in 0, 1:
        write_case(Path(f"by-hand/p{seed}"), seed, ["Bone_Mandible", "Parotid_L", "Parotid_R"])
    shutil.copytree("by-hand", "by-model")
    for case in Path("by-model").glob("*/segmentations"):
        shutil.copy(case / "Parotid_L.nii.gz", case / "Bone_Mandible.nii.gz")
    run("studies create", "study", "by-hand", "model=by-model", "--questions", 1)
    run("studies list")
    run("studies results", "study")
    run("studies remove", "study", "--yes")
    run("patients forget", "SECRET-ID", "--yes")
    shutil.rmtree(node.data_dir)
    run("restore", "backup")
    run("init", "--config", "first.toml")


def use_files(toy, hook):
    run("segment", save(toy_ct(), Path("ct")), "--model", toy, "--output", "rs.dcm")
    run("evaluate", "by-hand", "by-model", "--output", "scores")
    run("commission", "cases", "--model", toy, "--no-pairs")
    own = {"app": finetune_cli.app}
    results = write_results(Path("Dataset001/results"), plans(), dataset(["Larynx"]), 2)
    options = ["--orientation", "LPS", "--no-self-test"]
    run("import-nnunet", results, *options, "--output", "imported", **own)
    run("models list", **own)
    run("learning list", **own)
    # Two steps teach nothing, the server has no archive to give, and the toy model passes no gate.
    for command, *arguments in (
        ("train", "by-hand", "--output", "trained", "--steps", 2, "--minutes", 1),
        ("learning show", 1),
        ("learning accept", 1),
        ("learning undo",),
        ("import-totalsegmentator", "--url", hook.url, "--output", "fetched"),
        ("models add", "cads", "--url", hook.url),
        ("adapt", "cases", "--model", toy, "--method", "registration", "--output", "own"),
    ):
        with suppress(Refusal):
            run(command, *arguments, **own)
        ran.add(f"finetune {command}")


def main():
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", UP_AND_LOOPBACK))
    os.chdir(folder := Path(sys.argv[1]))
    toy = toy_model(folder / "toy")
    with (
        Tps() as tps,
        Webhook() as hook,
        Mailbox() as mailbox,
        ScriptedArchive(approved_case("P1"), None) as archive,
    ):
        ports = {"smtp": mailbox.port, "metrics": free_port(), "web": free_port()}
        extra = EXTRA.format(hook=hook.url, **ports) + peer_table(archive.port)
        node = Node(folder, tps.port, extra=extra, model=str(toy))
        archive.node_port = node.port
        with node, start_sidecar(node) as sidecar:
            try:
                use_node(node, tps, ports)
                node.until(lambda: "sidecar-ready" in node.log())
                ran.add("finetune serve")
            finally:
                sidecar.terminate()
        use_stopped_node(node)
        use_files(toy, hook)
    run("demo")
    print(json.dumps(sorted(ran)))


if __name__ == "__main__":
    main()
