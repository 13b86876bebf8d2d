"""Deciding whether an output folder holds this run's checkpoints, so that it may go on from them.

The hashes are stored beside the checkpoints. Their inputs are spelled out here, so that a run which
an earlier release began can be finished by a later one.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from finetune.train.plan import Overrides
from finetune.train.recipes import Recipe
from inference.anatomy.names import NameMap
from inference.errors import Code, Refusal
from inference.hashing import Verbatim, record_v1, sha256_v1
from inference.model.manifest import FILE_NAME, NetworkDesign


def run_digest_v1(
    case_digests: Sequence[str],
    *,
    recipe: Recipe,
    overrides: Overrides,
    names: NameMap,
    seed: int,
    curate: bool,
    parent_digest: str | None,
    adds_branches: bool = False,
) -> str:
    """Return the hash of a run's cases and options. The time budget may change between runs."""
    override_fields = {
        "spacing_mm": overrides.spacing_mm,
        "width": overrides.width,
        "learning_rate": overrides.learning_rate,
        "ensemble": overrides.ensemble,
    }
    settings = [
        Verbatim(f"<Recipe.{recipe.value.upper().replace('-', '_')}: '{recipe.value}'>"),
        record_v1("Overrides", override_fields),
        record_v1("Names", {"site": dict(names.site)}),
        seed,
        curate,
        adds_branches,
        parent_digest,
    ]
    return sha256_v1([list(case_digests), settings])


def designs_digest_v1(designs: Iterable[NetworkDesign]) -> str:
    """Return the hash of the networks that a run trains, which depend on the machine too."""
    records = []
    for design in designs:
        fields: dict[str, object] = {
            "network": design.network,
            "widths": design.widths,
            "range_hu": design.range_hu,
            "channels": design.channels,
            "spacing_zyx_mm": design.spacing_zyx_mm,
            "window_zyx": design.window_zyx,
            "overlap": design.overlap,
        }
        if design.regions:
            fields["regions"] = design.regions
        records.append(record_v1("Design", fields))
    return sha256_v1(records)


def claim_output(digest_file: Path, digest: str) -> None:
    """Store `digest` in the output's work folder. Refuse an output that another run has used."""
    work = digest_file.parent
    output = work.parent
    in_use = (output / FILE_NAME).exists() or any(work.glob("*.pt"))
    is_ours = digest_file.exists() and digest_file.read_text() == digest
    if in_use and not is_ours:
        raise Refusal(
            Code.INVALID_INPUT,
            f"{output} holds a model trained on other cases or settings. Choose another --output.",
        )
    work.mkdir(mode=0o700, parents=True, exist_ok=True)
    digest_file.write_text(digest)
