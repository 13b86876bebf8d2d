"""A physicist's work on candidates: listing them, accepting one, and undoing that."""

import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from dicomnode.admin.operator import current_user, open_queue
from dicomnode.admin.reload import reload_node
from dicomnode.config import Config, accepted
from dicomnode.config.accepted import Acceptance
from dicomnode.config.check_models import check_organs
from dicomnode.config.types import did_you_mean
from dicomnode.store import audit, process_lock
from dicomnode.store.candidates import Candidate, Candidates, CandidateState
from inference.anatomy.names import fold, standard_name
from inference.anatomy.organs import kind_of
from inference.errors import Code, Refusal
from inference.model.manifest import Manifest, read_manifest

# Writes the first model into the last folder, with some organs as the second model draws them.
OrganTaker = Callable[[Path, Path, Collection[str], Path], Manifest]


def list_candidates(written: Config) -> list[dict[str, Any]]:
    """Return the rows of `learning list`. `written` is the config without the accepted model."""
    serving = _serving_digest(written)
    acceptances = {one.candidate: one for one in accepted.in_force(written)}
    rows = []
    for candidate in Candidates(written.node.data_dir).read_all():
        state, reason = str(candidate.state), candidate.reason
        names = [offer.name for offer in candidate.offers]
        if candidate.number in acceptances:
            acceptance = acceptances[candidate.number]
            state, names = "accepted", list(dict.fromkeys(map(kind_of, acceptance.organs)))
            folder = accepted.folder_of(written.node.data_dir, acceptance.number)
            reason = f"Model {acceptance.digest} in {folder}"
        elif candidate.state is CandidateState.OFFERED and candidate.serving != serving:
            state, reason = "outdated", "The model that it was compared with no longer serves."
        rows.append(
            {
                "candidate": candidate.number,
                "started": audit.format_time(candidate.started_at)[:10],
                "state": state,
                "organs": ", ".join(names),
                "reason": reason,
            }
        )
    return rows


def list_comparisons(written: Config, number: int) -> list[dict[str, Any]]:
    """Return the rows of `learning show`."""
    rows = []
    for comparison in _find(written, number).comparisons:
        row = comparison.model_dump(exclude={"name", "organs", "test", "is_better"})
        row["p"] = float(f"{comparison.p:.2g}")
        rows.append({"organ": comparison.name, "better": comparison.is_better, **row})
    return rows


def report_of(written: Config, number: int) -> Path | None:
    """Return a candidate's commissioning report, if it has one."""
    path = Candidates(written.node.data_dir).report(number)
    if path.exists():
        return path
    return None


def accept(written: Config, number: int, names: Sequence[str], take: OrganTaker) -> Acceptance:
    """Accept a candidate for the organs `names`, or for all that it offers if there are none.

    The node serves the new model once it has reloaded.
    """
    queue = open_queue(written)
    data_dir = written.node.data_dir
    candidates = Candidates(data_dir)
    with queue.transaction() as connection:
        candidates.void_unsupported(connection)
    candidate = _offered(written, number)
    organs = _chosen_organs(candidate, names)
    serving = accepted.with_accepted_model(written).node.model[0]
    candidates.work_root.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=candidates.work_root) as scratch:
        model = Path(scratch) / "model"
        manifest = take(serving, candidates.model(number), organs, model)
        with queue.transaction() as connection:
            # A patient may have been forgotten meanwhile.
            _offered(written, number)
            acceptance = Acceptance(
                number=accepted.next_number(data_dir),
                candidate=number,
                organs=tuple(organs),
                digest=manifest.digest,
                base=accepted.base_of(written),
                base_digest=read_manifest(written.node.model[0]).digest,
                scans=candidate.scans,
            )
            detail = f"{number}: {', '.join(organs)}; model {manifest.digest}"
            audit.record(connection, "candidate accepted", current_user(), detail)
            accepted.add(data_dir, acceptance, model)
    return acceptance


def undo(written: Config) -> Acceptance:
    """Undo the latest acceptance. The model before it serves once the node has reloaded."""
    with open_queue(written).transaction() as connection:
        acceptances = accepted.in_force(written)
        if not acceptances:
            raise Refusal(
                Code.INVALID_INPUT, "No candidate is accepted: the config's model serves."
            )
        *earlier, latest = acceptances
        try:
            check_organs(accepted.serving(written, earlier[-1]) if earlier else written)
        except Refusal as refusal:
            reason = f"The config needs the accepted model, so change it first. {refusal.reason}"
            raise Refusal(Code.INVALID_CONFIG, reason) from refusal
        detail = f"{latest.candidate}: model {latest.digest}"
        audit.record(connection, "acceptance undone", current_user(), detail)
        accepted.mark_undone(written.node.data_dir, latest)
    return latest


def reload_if_running(config: Config) -> bool:
    """Have this host's node follow an acceptance or its undoing. Return False if none runs."""
    if not process_lock.is_running(config.node):
        return False
    reload_node(config.node)
    return True


def _find(written: Config, number: int) -> Candidate:
    """Return a candidate, or refuse a number that none has."""
    candidate = Candidates(written.node.data_dir).find(number)
    if candidate is None:
        raise Refusal(Code.INVALID_INPUT, f"There is no candidate {number}. See `learning list`.")
    return candidate


def _serving_digest(written: Config) -> str:
    return read_manifest(accepted.with_accepted_model(written).node.model[0]).digest


def _offered(written: Config, number: int) -> Candidate:
    """Return a candidate, or refuse one that cannot be accepted."""
    candidate = _find(written, number)
    if candidate.state is not CandidateState.OFFERED:
        reason = f"Candidate {number} is not on offer ({candidate.state}). {candidate.reason}"
        raise Refusal(Code.INVALID_INPUT, reason.strip())
    if candidate.serving != _serving_digest(written):
        raise Refusal(
            Code.INVALID_INPUT,
            f"Candidate {number} was compared with model {candidate.serving}, which no longer "
            "serves. To accept it for other organs, undo its acceptance first.",
        )
    return candidate


def _chosen_organs(candidate: Candidate, names: Sequence[str]) -> list[str]:
    """Return the offered organs that `names` mean. One side of a pair stands for both."""
    offers = {fold(offer.name): offer for offer in candidate.offers}
    listed = [offer.name for offer in candidate.offers]
    organs: set[str] = set()
    for name in names or listed:
        offer = offers.get(fold(name)) or offers.get(fold(kind_of(standard_name(name) or name)))
        if offer is None:
            raise Refusal(
                Code.INVALID_INPUT,
                f"Candidate {candidate.number} offers {', '.join(listed)}, and not "
                f"{name}{did_you_mean(name, listed) or '.'}",
            )
        organs.update(offer.organs)
    return sorted(organs)
