"""`--template` on the commands that work on files, with the toy model."""

import json
import shutil
from importlib.metadata import version

import pytest
from pydicom import dcmread
from typer.testing import CliRunner

from dicomnode import cli
from dicomnode.config.template_file import read_template
from dicomnode.offline.site_names import read_site_names
from finetune import cli as finetune_cli
from finetune.adapt.folders import read_signed
from tests.rig.cts import save
from tests.rig.templates import NAMES, TEMPLATE
from tests.rig.toy import toy_ct

ORGANS = {"Brainstem", "Parotid_L", "Parotid_R"}


def run(*arguments, app=cli.app):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def site(toy, tmp_path_factory):
    """A template, and a case whose contours are the node's own, approved and without codes."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "neck.toml").write_text(TEMPLATE)
    options = "--model", toy, "--template", folder / "neck.toml"
    case = save(toy_ct(), folder / "cases/one")
    run("segment", case, "--output", case / "rs.dcm", *options)
    rtstruct = dcmread(case / "rs.dcm")
    rtstruct.ApprovalStatus = "APPROVED"
    del rtstruct.RTROIObservationsSequence
    for roi in rtstruct.StructureSetROISequence:
        del roi.ROIGenerationDescription
    rtstruct.save_as(case / "rs.dcm")
    return folder, options


def test_segment_writes_the_templates_structures_and_no_file_for_an_empty_one(site):
    folder, options = site
    rois = dcmread(folder / "cases/one/rs.dcm").StructureSetROISequence
    assert [roi.ROIName for roi in rois] == NAMES
    assert (
        "5 structures"
        in run("segment", folder / "cases", "--output", folder / "m", *options).output
    )
    written = {path.name.removesuffix(".nii.gz") for path in folder.glob("m/segmentations/*.gz")}
    assert written == set(NAMES[3:-1])


def test_scoring_training_and_adapting_read_its_names_and_pass_over_what_it_derives(site):
    folder, (*_, template) = site
    case = folder / "cases/one"
    copy = shutil.copy(case / "rs.dcm", folder)
    scored = run("evaluate", case, copy, "--template", template, "--json").stdout
    assert {row["organ"] for row in json.loads(scored)["scores"]} == ORGANS
    report = run(
        "train", case, "--report-only", "--template", template, app=finetune_cli.app
    ).output
    assert "Parotid_L" in report and "Gland 1" not in report and "Parotids" not in report
    _, signed = read_signed(case, read_site_names(None, template), True, read_template(template))
    assert signed.masks.keys() == ORGANS and not signed.left_out


def test_commissioning_scores_what_it_sends_and_a_rerun_sees_it_change(site):
    folder, options = site
    report, reference = folder / "report.html", folder / "reference"
    done = run(
        "commission", folder / "cases", "--output", report, "--keep-reference", reference, *options
    )
    assert done.exit_code == 0, done.output
    page = report.read_text()
    assert "<b>1.000</b>Dice, mean over" in page and "From BS, margin 5 mm" in page
    assert "Not tested" not in page
    assert "Nothing has changed" in run("commission", "--rerun", reference, *options).output
    (wider := folder / "wider.toml").write_text(TEMPLATE.replace("= 5", "= 9"))
    changed = run("commission", "--rerun", reference, *options[:-1], wider).output
    assert "Changed: BS_Safe (derived) differs" in changed and "Changed: the template" in changed


def test_the_version_is_shown():
    assert run("--version").output == f"dicomnode {version('dicomnode')}\n"
