"""The starter's Dice against people's contours, and how far altered scans mislead it.

python -m benchmarks.starter OPENKBP UNPACKED_TEST_DATA [--model FOLDER] [--device DEVICE]
"""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

import typer

from dicomnode.dicom.rtstruct.fill import fill_rois
from dicomnode.dicom.rtstruct.read import read_structure_set
from inference.anatomy.names import standard_name
from inference.anatomy.organs import BODY, OPEN_ENDED, kind_of
from inference.image.mask import Mask, dice
from inference.image.resample import resample_upright
from inference.io import nifti
from inference.model.device import Device
from inference.model.manifest import STARTER_MODEL
from inference.pipeline.model import Model
from make_starter.sources import Sources
from tests.rig import alterations
from tests.rig.cts import read

VALIDATION_PAIRS = {"kbp212": "0522c0226", "kbp233": "0522c0773"}
PAROTIDS = "Parotid_L", "Parotid_R"


def read_rois(path, grid):
    return fill_rois(read_structure_set(path).rois, grid)


def contoured_scans(openkbp, data):
    """Yield each scan, and its masks under the name of whoever drew them."""
    sources = Sources(openkbp, data / "fine-masks")
    for folder in sorted((openkbp / "validation").iterdir()):
        volume = nifti.read_volume(folder / "ct.nii.gz")
        yield volume, {"OpenKBP": nifti.read_masks(folder, volume.geometry)}
        if folder.name in VALIDATION_PAIRS:
            # A 4 mm grid would lose the smallest of these contours.
            fine = resample_upright(volume, volume.geometry.bounds_mm(), (2.5, 1, 1), 0)
            shapes = sources.read_shapes(VALIDATION_PAIRS[folder.name], ("oncologist",))
            yield fine, {"DeepMind": {name: s.on(fine.geometry) for name, s in shapes.items()}}
    volume, _ = read(data / "planning-ct/ct")
    grid = volume.geometry
    pddca = {}
    for path in (data / "planning-ct/pddca").iterdir():
        pddca.update(nifti.read_rois(path, grid))
    eclipse = read_rois(data / "planning-ct/RS.eclipse.dcm", grid)
    # That file has the two lenses' names swapped.
    eclipse["Lens_L"], eclipse["Lens_R"] = eclipse["Lens_R"], eclipse["Lens_L"]
    clinic = eclipse | read_rois(data / "planning-ct/RS.rtog.dcm", grid)
    yield volume, {"PDDCA": pddca, "planning-ct": clinic}
    volume, _ = read(data / "same-patient/planning_ct")
    clinic = read_rois(data / "same-patient/RS.tomotherapy.dcm", volume.geometry)
    yield volume, {"same-patient": clinic}


def in_slices_of(reference, mask):
    box = (reference.box[0], *mask.box[1:])
    return Mask.of(mask.within(box), box)


def show_accuracy(model, openkbp, data):
    scores = defaultdict(lambda: defaultdict(list))
    for volume, references in contoured_scans(openkbp, data):
        masks = model.segment(volume).masks
        for who, theirs in references.items():
            for their_name, reference in theirs.items():
                name = standard_name(their_name)
                if not reference or name == BODY or name not in model.manifest.organ_names:
                    continue
                scores[kind_of(name)][who].append(dice(masks.get(name), reference))
                if name in OPEN_ENDED and name in masks:
                    row = f"{name}, in the reference's slices"
                    scores[row][who].append(dice(in_slices_of(reference, masks[name]), reference))
    columns = "OpenKBP", "DeepMind", "PDDCA", "planning-ct", "same-patient"
    print(f"| Dice | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for organ, own in sorted(scores.items()):
        cells = [f"{fmean(own[who]):.2f}" if who in own else "" for who in columns]
        print(f"| {organ} | {' | '.join(cells)} |")


def full_resolution_scans(data):
    for folder in "planning-ct/ct", "same-patient/planning_ct", "same-patient/petct_ct":
        yield read(data / folder, force=True)[0]
    for path in sorted(data.glob("more-heads/*/ct.nii")):
        yield nifti.read_volume(path)


def show_robustness(model, data):
    rows = defaultdict(list)
    for volume in full_resolution_scans(data):
        plain = model.segment(volume).masks
        for bolus in (10, -50, 0), (15, 100, 0), (5, 0, 3):
            covered, where = alterations.with_bolus(volume, plain, *bolus)
            masks = model.segment(covered).masks
            for name in PAROTIDS:
                mask, title = masks[name], "Bolus of {} mm and {} HU, gap {} mm".format(*bolus)
                rows[f"{title}: parotid Dice"].append(dice(mask, plain[name]))
                rows[f"{title}: share in it"].append(where[mask.box][mask.voxels].mean())
        for offset_hu in -100, -30, 100:
            found = model.segment(alterations.with_values_shifted(volume, offset_hu))
            overlaps = [dice(found.masks.get(name), plain[name]) for name in plain]
            rows[f"{offset_hu:+} HU: mean Dice"].append(fmean(overlaps))
            rows[f"{offset_hu:+} HU: flagged"].append(bool(found.offset_hu))
        for name in *PAROTIDS, "Glnd_Submand_L", "Glnd_Submand_R":
            found = model.segment(alterations.with_organ_replaced_by_fat(volume, plain[name]))
            is_flagged = any(finding.organ == name for finding in found.findings)
            rows[f"{kind_of(name)} removed: flagged"].append(is_flagged)
            rows[f"{kind_of(name)} removed: left out"].append(name not in found.masks)
    for title, values in rows.items():
        print(title, [round(float(value), 2) for value in values])


def main(openkbp: Path, data: Path, model: Path = STARTER_MODEL, device: Device = Device.AUTO):
    loaded = Model(model, device)
    show_accuracy(loaded, openkbp, data)
    show_robustness(loaded, data)


if __name__ == "__main__":
    typer.run(main)
