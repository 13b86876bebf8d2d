"""General model, registration, fine-tuning and the default, on replanning scans.

    python -m benchmarks.adaptation CASES --work DIR            simulates a replan of each case
    python -m benchmarks.adaptation PAIRS --work DIR --pairs    PAIRS/<patient>/{first,replan}/

`--papers DATA` adds the way of Kim et al. and Cubero et al.: one model for all, trained on from the
general one with the first scans added to DATA. Run again, it goes on where it stopped.
"""

import json
import subprocess
import sys
import time
import zlib
from itertools import combinations
from pathlib import Path
from statistics import fmean, median

import numpy as np
import typer

from dicomnode.config import model_folder
from dicomnode.qa.evaluation.paired_tests import paired_test
from finetune.adapt.folders import adapt_case, read_signed
from finetune.adapt.replan import simulate_replan
from inference.anatomy.names import NameMap
from inference.anatomy.organs import BODY
from inference.errors import Refusal
from inference.image.mask import dice
from inference.model.device import Device
from inference.model.patient_record import AdaptationMethod
from inference.patient.model import PatientModel
from inference.patient.prior import Prior
from inference.patient.skull import MIN_SKULL_CORRELATION
from inference.pipeline.model import Model


def replan_of(case, pairs, volume, signed, found):
    if pairs:
        replan, drawn = read_signed(case / "replan", NameMap(), False)
        masks = drawn.masks
    else:
        guides = {name: mask for name, mask in found.masks.items() if name != BODY} | signed.masks
        rng = np.random.default_rng(zlib.crc32(case.name.encode()))
        replan, masks = simulate_replan(volume, guides, rng)
    return replan, {name: masks[name] for name in signed.masks if name in masks and name != BODY}


def scored(masks, truth):
    return {name: dice(masks.get(name), mask) for name, mask in truth.items()}


def adapted(volume, signed, replan, truth, general, folder):
    """Where the gate or the identity check says no, the node would use the general model."""
    row, started = {"dice": {}}, (time.monotonic(), time.process_time())
    try:
        if not folder.exists():
            adapt_case(volume, signed, general, folder, Device.AUTO)
            row["adapt_s"] = time.monotonic() - started[0]
            row["adapt_cpu_s"] = time.process_time() - started[1]
        row["megabytes"] = sum(path.stat().st_size for path in folder.rglob("*")) / 1e6
        model = PatientModel(folder, Device.AUTO)
        for method, result in zip(
            AdaptationMethod, model.segment_by(replan, list(AdaptationMethod)), strict=True
        ):
            row["dice"][method] = scored(result.masks, truth)
    except Refusal as refusal:
        row["refused"] = str(refusal)
    return row


def train_for_all(data, firsts, general, minutes, output):
    if not (output / "manifest.json").exists():
        command = [Path(sys.executable).with_name("dicomnode-finetune"), "train", data, *firsts]
        command += ["--from", general, "--whole", "--minutes", str(minutes), "--output", output]
        subprocess.run(command, check=True)
    return Model(output, Device.AUTO)


def show(rows):
    others = [
        *AdaptationMethod,
        *(["papers"] if all("papers" in row["dice"] for row in rows) else []),
    ]
    methods = ["general", *others]

    def of(method, organ=None):
        own = [row["dice"].get(method, row["dice"]["general"]) for row in rows]
        return [
            one[organ] if organ else fmean(one.values()) for one in own if organ in (None, *one)
        ]

    print(f"| Dice | Patients | {' | '.join(methods)} |\n|{'---|' * (len(methods) + 2)}")
    organs = sorted({organ for row in rows for organ in row["dice"]["general"]})
    for organ in organs:
        means = " | ".join(f"{fmean(of(method, organ)):.3f}" for method in methods)
        print(f"| {organ} | {len(of('general', organ))} | {means} |")
    means = " | ".join(f"{fmean(fmean(of(m, organ)) for organ in organs):.3f}" for m in methods)
    print(f"| Mean of organs | {len(rows)} | {means} |\n")
    duels = [(m, "general") for m in others] + [(AdaptationMethod.COMBINED, m) for m in others[1:]]
    for first, second in duels:
        gains = np.subtract(of(first), of(second))
        test, _, p = paired_test(gains)
        print(
            f"{first} over {second}: {gains.mean():+.3f} a patient, least {gains.min():+.3f}; "
            f"{test}, Bonferroni p = {min(p * len(duels), 1):.2g}"
        )
    print("Refused:", [row["refused"] for row in rows if "refused" in row])
    for key in "adapt_s", "adapt_cpu_s", "megabytes":
        print(f"Median {key}: {median([row[key] for row in rows if key in row] or [np.nan]):.0f}")


def main(
    cases: Path,
    work: Path = typer.Option(),  # noqa: B008
    pairs: bool = False,
    model: str = "starter",
    papers: Path | None = None,
    papers_minutes: float = 30,
):
    general = Path(model_folder(model))
    general_model = Model(general, Device.AUTO)
    patients = sorted(path for path in cases.iterdir() if path.is_dir())
    firsts = [case / "first" if pairs else case for case in patients]
    work.mkdir(parents=True, exist_ok=True)
    for_all = papers and train_for_all(papers, firsts, general, papers_minutes, work / "for-all")
    rows, scans = [], []
    for case, first in zip(patients, firsts, strict=True):
        volume, signed = read_signed(first, NameMap(), False)
        found = general_model.segment(volume)
        scans.append((Prior.of(volume, signed.masks, found), found))
        path = work / f"{case.name}.json"
        row = json.loads(path.read_text()) if path.exists() else None
        if row is None or (for_all and "papers" not in row["dice"]):
            replan, truth = replan_of(case, pairs, volume, signed, found)
            row = row or adapted(volume, signed, replan, truth, general, work / case.name)
            again = general_model.segment(replan)
            row["dice"]["general"] = scored(again.masks, truth)
            row["likeness"] = scans[-1][0].skull_correlation(replan, again)
            if for_all:
                row["dice"]["papers"] = scored(for_all.segment(replan).masks, truth)
            path.write_text(json.dumps(row))
        rows.append(row)
    show(rows)
    strangers = [
        a.skull_correlation(b.volume, found) for (a, _), (b, found) in combinations(scans, 2)
    ]
    for who, values in ("Replans", [row["likeness"] for row in rows]), ("Strangers", strangers):
        passed = sum(value >= MIN_SKULL_CORRELATION for value in values)
        span = f"{min(values, default=np.nan):.2f} to {max(values, default=np.nan):.2f}"
        print(f"{who} that pass the identity check: {passed} of {len(values)}, likeness {span}")


if __name__ == "__main__":
    typer.run(main)
