"""From a first CT to better contours on the replan, over real sockets and processes."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager

import numpy as np

from dicomnode.config import read_config
from dicomnode.signoff.operator import list_sign_offs
from finetune.adapt.replan import simulate_replan
from inference.manifest import STARTER_MODEL
from inference.mask import dice
from tests.rig.node import Node, Tps
from tests.rig.signing import ball, dated, grown, masks_of, structure_set

# These lines go on with the TPS's table.
EXTRA = "may_sign_off = true\n[adaptation]\nsteps = 30"


@contextmanager
def sidecar(node):
    command = [sys.executable, "-m", "finetune", "serve", "--config", node.path]
    with node.log_path.open("a") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            yield process
        finally:
            process.terminate()


def states(node):
    return [one["state"] for one in list_sign_offs(read_config(node.path), None)]


def answer(node, tps, ct):
    node.send(ct)
    node.reaches(ct, "delivered")
    return tps.results_for(ct)[0]


def test_signed_off_contours_improve_the_replan(tmp_path, head):
    grid, first = head.geometry, dated(head, "20260101", SpecificCharacterSet="ISO_IR 100")
    general = shutil.copytree(STARTER_MODEL, tmp_path / "general")
    with Tps() as tps:
        node = Node(tmp_path, tps.port, extra=EXTRA, model="general")
        with node:
            drawn = masks_of(answer(node, tps, first), grid)
            below_mm = drawn["Parotid_L"].centre_mm(grid) + np.array([-20, -25, -45])
            edits = {"Parotid_L": grown(drawn["Parotid_L"], grid), "Glnd": ball(below_mm, 13, grid)}
            kept = {name: drawn[name] for name in ("Brainstem", "Parotid_R")}
            approved = structure_set(first, kept | edits | {"PTV": edits["Glnd"]}, tmp_path)
            approved.StructureSetROISequence[2].ROIName = "Parotide G"
            approved.StructureSetROISequence[3].ROIName = "Glande déplacée"
            approved.ROIContourSequence[3].ROIDisplayColor = [1, 2, 3]
            node.send([approved], "TPS")

            with sidecar(node) as killed:
                node.until(lambda: list(node.data_dir.glob("patients/*.partial/*.pt")))
                killed.kill()
            with sidecar(node) as stopped:
                node.until(lambda: states(node) != ["waiting for the sidecar"])
                assert states(node) == ["live"], node.command("patients", "list").stdout
                swapped = {"Parotid_L": drawn["Parotid_R"], "Parotid_R": drawn["Parotid_L"]}
                node.send([structure_set(first, swapped, tmp_path)], "TPS")
                node.until(lambda: states(node) == ["replaced", "held"])
                assert "wrong side" in node.command("patients", "list").stdout
            assert stopped.returncode == 0

            volume, truth = simulate_replan(head, drawn | edits, np.random.default_rng(3))
            replan = dated(volume, "20260206", SpecificCharacterSet="ISO_IR 100")
            result = answer(node, tps, replan)
            other = answer(node, tps, dated(volume, "20260206", PatientID="SECRET-OTHER"))
            shown = node.command("status").stdout

        masks, plain = masks_of(result, volume.geometry), masks_of(other, volume.geometry)
        assert (result.StructureSetLabel, other.StructureSetLabel) == ("Adapted", "Auto")
        assert masks.keys() == plain.keys() - {"Parotid_L"} | {"Parotide G", "Glande déplacée"}
        before = dice(plain["Parotid_L"], truth["Parotid_L"])
        assert dice(masks["Parotide G"], truth["Parotid_L"]) > before + 0.06
        assert dice(masks["Glande déplacée"], truth["Glnd"]) > 0.75
        new = result.StructureSetROISequence[-1]
        assert "registration" in new.ROIGenerationDescription and "volume" in new.ROIDescription
        assert result.ROIContourSequence[-1].ROIDisplayColor == [1, 2, 3]
        assert "Parotid_L: volume" in shown and "SECRET" not in node.log()

        # With another general model, the sign-off is learned anew without anyone asking.
        (old,) = node.data_dir.glob("patients/*")
        manifest = json.loads((general / "manifest.json").read_text())
        manifest["organs"][0]["volume_ml"] += 1
        (general / "manifest.json").write_text(json.dumps(manifest))
        with node, sidecar(node):
            node.until(lambda: list(node.data_dir.glob(f"patients/{old.name[0]}-*.partial/*.pt")))
            assert old.exists()
