"""The sidecar's work in idle time: training a candidate from sign-offs, and offering it if it wins.

A candidate's record says what it is made of, so a sidecar that restarts goes on where it stopped.
"""

import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import rich.progress
import structlog
from filelock import FileLock, Timeout

from dicomnode.config import Config, accepted, read_written_config
from dicomnode.logs import error_fields
from dicomnode.qa.commissioning import report
from dicomnode.qa.commissioning.run import CommissioningRequest, run_commissioning
from dicomnode.qa.evaluation.scoring import ScoringSettings
from dicomnode.qa.learning import comparison
from dicomnode.qa.learning.cases import SignedCase, SignedCaseReader, write_case
from dicomnode.qa.learning.choice import FEWEST_PATIENTS, plan_candidate
from dicomnode.store import audit, notices
from dicomnode.store.candidates import Candidate, Candidates, CandidateState, OrganComparison
from dicomnode.store.database import UNAVAILABLE
from dicomnode.store.queue import JobQueue
from dicomnode.store.spool import Spool
from finetune.data.selection import CaseSources
from finetune.progress import Budget, ProgressDisplay, TrainingProgress
from finetune.train import branches, run
from inference.anatomy.names import NameMap
from inference.anatomy.organs import kind_of
from inference.durable import commit_folder, sync
from inference.errors import Code, Refusal
from inference.model.manifest import Scores, read_manifest, write_manifest
from inference.pipeline.model import Model

_Item = TypeVar("_Item")
# Restarts count too. Without a limit, one that runs out of memory would end the sidecar for ever.
MAX_ATTEMPTS = 10
# Training stores each scan as it is and blurred, and its labels.
_COPIES_OF_A_SCAN = 1.5
_TAUGHT = "taught"

log = structlog.get_logger()


class _Interrupted(Exception):
    """The candidate has been voided meanwhile."""


class _NotOffered(Exception):
    """The candidate has not earned an offer. The message says why, and names no patient."""

    def __init__(self, reason: str, comparisons: Sequence[OrganComparison] = ()) -> None:
        super().__init__(reason)
        self.comparisons = tuple(comparisons)


class _NoRoom(Exception):
    """The prepared cases would take disk space that the node needs. The message says how much."""


class _PausingDisplay(ProgressDisplay):
    """Shows nothing, as the report on cases names patients. It pauses at each step and case."""

    def __init__(self, pause: Callable[[], None]) -> None:
        super().__init__(rich.progress.Progress(disable=True))
        self._pause = pause

    def say(self, text: str) -> None:
        pass

    def track(self, items: Collection[_Item], description: str) -> Iterable[_Item]:
        for item in items:
            self._pause()
            yield item

    def stage(self, name: str, budget: Budget) -> Callable[[TrainingProgress], None]:
        return lambda _: self._pause()


class Learner:
    """Trains one candidate at a time. It calls `wait_until_idle` between any two steps."""

    def __init__(
        self, config_path: Path, queue: JobQueue, wait_until_idle: Callable[[], None]
    ) -> None:
        self._config_path = config_path
        self._queue = queue
        self._wait_until_idle = wait_until_idle

    def run(self) -> None:
        """Finish the candidate that is in training, or else train a new one if it is due."""
        written = read_written_config(self._config_path)
        if not written.learning.enabled:
            return
        candidates = Candidates(written.node.data_dir)
        candidates.work_root.mkdir(exist_ok=True)
        try:
            # Each host may run a sidecar.
            lock = FileLock(candidates.work_root / "learner.lock").acquire(timeout=0)
        except Timeout:
            return
        with lock:
            config = accepted.with_accepted_model(written)
            candidate = self._begin(written, config, candidates)
            if candidate:
                pause = partial(self._pause, candidates, candidate)
                self._attempt(_Attempt(written, config, self._queue, candidate, pause))

    def _begin(self, written: Config, config: Config, candidates: Candidates) -> Candidate | None:
        """Return the candidate to work on, with this attempt counted."""
        with self._queue.transaction() as connection:
            candidates.void_unsupported(connection)
        earlier = candidates.read_all()
        candidate = next((one for one in earlier if one.state is CandidateState.TRAINING), None)
        is_new = candidate is None
        if candidate is None:
            with self._queue.database.connect() as connection:
                candidate = plan_candidate(connection, written, config, earlier)
        if candidate is None:
            return None
        with self._queue.transaction() as connection:
            if not is_new and candidates.find(candidate.number) != candidate:
                return None
            if candidate.serving != read_manifest(config.node.model[0]).digest:
                reason = "Another model serves since it was begun."
                candidates.end(connection, candidate, CandidateState.VOID, reason)
                return None
            candidate = candidate.model_copy(update={"attempts": candidate.attempts + 1})
            candidates.write(candidate)
            # A patient may have been forgotten since it was planned.
            candidates.void_unsupported(connection)
        return candidate

    def _pause(self, candidates: Candidates, candidate: Candidate) -> None:
        self._wait_until_idle()
        if candidates.find(candidate.number) != candidate:
            raise _Interrupted

    def _attempt(self, attempt: "_Attempt") -> None:
        number = attempt.candidate.number
        log.info("learning", candidate=number, attempt=attempt.candidate.attempts)
        try:
            if attempt.candidate.attempts > MAX_ATTEMPTS:
                reason = f"It was broken off {MAX_ATTEMPTS} times. See the sidecar's log."
                attempt.end(CandidateState.FAILED, reason)
            else:
                attempt.train_and_offer()
        except _NotOffered as verdict:
            attempt.end(CandidateState.NOT_OFFERED, str(verdict), verdict.comparisons)
        except _NoRoom as shortage:
            attempt.end(CandidateState.FAILED, str(shortage))
        except Refusal as refusal:
            # Its sentence may name a patient's files or ROIs.
            log.error("learning-broke-off", candidate=number, code=refusal.code)
        except (_Interrupted, *UNAVAILABLE):
            log.info("learning-broke-off", candidate=number)
        except Exception as error:
            log.error("learning-broke-off", candidate=number, **error_fields(error))
        # Files may have been written after a patient was forgotten.
        with self._queue.transaction() as connection:
            attempt.candidates.void_unsupported(connection)


@dataclass(frozen=True)
class _Attempt:
    """One go at a candidate. `written` is the config without the accepted model."""

    written: Config
    config: Config
    queue: JobQueue
    candidate: Candidate
    pause: Callable[[], None]

    @property
    def candidates(self) -> Candidates:
        return Candidates(self.config.node.data_dir)

    @property
    def work(self) -> Path:
        return self.candidates.work(self.candidate.number)

    @property
    def serving_folder(self) -> Path:
        return self.config.node.model[0]

    def train_and_offer(self) -> None:
        """Train, compare and commission the candidate. Raise _NotOffered unless it wins."""
        serving = Model(self.serving_folder, self.config.node.device.or_cpu)
        if not branches.can_take_branches(serving.manifest):
            raise _NotOffered("Only the starter, or a model of the default recipe, can be taught.")
        reader = SignedCaseReader(self.config, self.queue.database, serving)
        training = reader.read_all(self.candidate.training, self.pause)
        scoring = reader.read_all(self.candidate.scoring, self.pause)
        acceptances = accepted.in_force(self.written)
        seen_before = acceptances[-1].scans if acceptances else frozenset()
        seen = seen_before | {case.scan for case in training}
        # The same scan may have come under another ID, as after a correction.
        twins = {case.patient for case in scoring if case.scan in seen}
        scoring = [case for case in scoring if case.patient not in twins]

        organs = _organs_to_learn(training, scoring)
        training = [case for case in training if organs.intersection(case.edited)]
        settings = ScoringSettings(
            NameMap().including(organs), tolerance_mm=self.config.monitoring.tolerance_mm
        )
        self._check_room(training)
        cases = self._write_cases(training, scoring, organs)
        taught = self._train(cases / "training", settings.names)
        comparisons = self._compare(serving, taught, cases, settings)
        model = self._with_winners(taught, comparisons)
        repeated = {case.patient for case in training if case.scan in seen_before}
        self._describe(model, comparisons, len(repeated))
        self._commission(model, cases / "scoring", settings, comparisons)
        scans = seen_before | {case.scan for case in training}
        self._offer(model, self.candidate.model_copy(update={"scans": scans}), comparisons)

    def end(
        self, state: CandidateState, reason: str, comparisons: Sequence[OrganComparison] = ()
    ) -> None:
        """Record that the candidate is not offered. Only a failure is worth a notice."""
        number = self.candidate.number
        with self.queue.transaction() as connection:
            if self.candidates.find(number) != self.candidate:
                return
            ended = self.candidate.model_copy(update={"comparisons": tuple(comparisons)})
            self.candidates.end(connection, ended, state, reason)
            if state is CandidateState.FAILED:
                text = f"Candidate {number} failed. {reason}"
                notices.add(connection, "candidate failed", text)
        log.info("learned", candidate=number, state=state)

    def _check_room(self, training: Sequence[SignedCase]) -> None:
        """Training must never make the node refuse a scan, or retention delete one."""
        # A kill may have left them.
        shutil.rmtree(self.work / _TAUGHT / run.WORK_FOLDER / "cases", ignore_errors=True)
        config = self.config
        kept_bytes = max(2 * config.limits.reserve_mb * 1e6, (config.retention.free_gb or 0) * 1e9)
        needed_bytes = kept_bytes + _COPIES_OF_A_SCAN * sum(case.scan_bytes for case in training)
        if Spool(config.node.data_dir).free_bytes() < needed_bytes:
            raise _NoRoom(f"It needs {needed_bytes / 1e9:.1f} GB free in the data folder.")

    def _write_cases(
        self, training: Sequence[SignedCase], scoring: Sequence[SignedCase], organs: Collection[str]
    ) -> Path:
        spool, root = Spool(self.config.node.data_dir), self.work / "cases"
        shutil.rmtree(root, ignore_errors=True)
        for case in training:
            write_case(spool, case, case.edited, organs, root / "training")
        for case in scoring:
            write_case(spool, case, case.edited, organs, root / "scoring")
            write_case(spool, case, case.unedited, organs, root / "unedited")
        return root

    def _train(self, cases: Path, names: NameMap) -> Path:
        request = run.TrainingRequest(
            sources=CaseSources([cases], names=names),
            output=self.work / _TAUGHT,
            name=f"learned-{self.candidate.number}",
            parent=self.serving_folder,
            # The clock would count the pauses.
            steps=self.config.learning.steps,
            device=self.config.node.device.or_cpu,
        )
        try:
            run.train(request, _PausingDisplay(self.pause))
        except Refusal as refusal:
            if refusal.code is Code.NO_BETTER:
                raise _NotOffered("It has learned nothing from the edits.") from refusal
            # The checkpoints may be of other cases, as after a change of the name map.
            shutil.rmtree(request.output, ignore_errors=True)
            raise
        return request.output

    def _compare(
        self, serving: Model, taught: Path, cases: Path, settings: ScoringSettings
    ) -> list[OrganComparison]:
        ours = {comparison.CANDIDATE: Model(taught, serving.device)}
        both = {comparison.SERVING: serving, **ours}
        scores = comparison.score_models(cases / "scoring", both, settings, self.pause)
        unedited = comparison.score_models(cases / "unedited", ours, settings, self.pause)
        changed = branches.organs_taught(self.serving_folder, taught)
        return comparison.compare(scores, unedited, changed)

    def _with_winners(self, taught: Path, comparisons: Sequence[OrganComparison]) -> Path:
        """Write the serving model with only those organs changed that the candidate has won."""
        won = [organ for one in comparisons if one.is_better for organ in one.organs]
        if not won:
            raise _NotOffered(
                "It draws no organ clearly better than the serving model.", comparisons
            )
        model = self.work / "model"
        shutil.rmtree(model, ignore_errors=True)
        branches.take_organs(self.serving_folder, taught, won, model)
        return model

    def _describe(self, model: Path, comparisons: Sequence[OrganComparison], repeated: int) -> None:
        """Complete the model card. `repeated` patients had been seen by the serving model too."""
        manifest, base = read_manifest(model), read_manifest(self.written.node.model[0])
        changes = {
            "data": f"this node's sign-offs; continued from {base.name}: {base.training.data}",
            "patients": manifest.training.patients_seen - repeated,
        }
        training = manifest.training.model_copy(update=changes)
        won = [one for one in comparisons if one.is_better]
        scores = Scores(
            data="other patients' edited contours",
            cases=max(one.patients for one in won),
            dice={one.name: one.candidate_dice for one in won},
        )
        write_manifest(model, manifest.model_copy(update={"training": training, "scores": scores}))

    def _commission(
        self,
        model: Path,
        cases: Path,
        settings: ScoringSettings,
        comparisons: Sequence[OrganComparison],
    ) -> None:
        request = CommissioningRequest(
            cases=cases,
            models=[model],
            device=self.config.node.device.or_cpu,
            settings=settings,
            names_file=None,
            steps=None,
            reference=None,
        )
        result = run_commissioning(request, lambda _: self.pause())
        if not result.sides.passed:
            raise _NotOffered("It failed the left-right test.", comparisons)
        candidate = self.candidate.model_copy(update={"comparisons": tuple(comparisons)})
        report.write(result, self.work / "report.html", candidate)

    def _offer(
        self, model: Path, candidate: Candidate, comparisons: Sequence[OrganComparison]
    ) -> None:
        """Put the model and its report in place, void any earlier offer, and add the notice."""
        candidates, number = self.candidates, candidate.number
        changes = {"state": CandidateState.OFFERED, "comparisons": tuple(comparisons)}
        offered = candidate.model_copy(update=changes)
        with self.queue.transaction() as connection:
            candidates.void_unsupported(connection)
            if candidates.find(number) != self.candidate:
                return
            for earlier in candidates.read_all():
                if earlier.state is CandidateState.OFFERED:
                    reason = f"Candidate {number} has taken its place."
                    candidates.end(connection, earlier, CandidateState.VOID, reason)
            shutil.rmtree(candidates.model(number), ignore_errors=True)
            commit_folder(model, candidates.model(number))
            sync(self.work / "report.html")
            (self.work / "report.html").replace(candidates.report(number))
            names = ", ".join(offer.name for offer in offered.offers)
            audit.record(connection, "candidate offered", "sidecar", f"{number}: {names}")
            notices.add(
                connection, "candidate offered", _notice(offered, candidates.report(number))
            )
            candidates.write(offered)
        log.info("learned", candidate=number, state=offered.state)


def _organs_to_learn(training: Sequence[SignedCase], scoring: Sequence[SignedCase]) -> set[str]:
    """Return the organs that are edited in enough patients, both to learn from and to test on."""
    enough = []
    for cases in training, scoring:
        edits = {(kind_of(organ), case.patient) for case in cases for organ in case.edited}
        counts = Counter(kind for kind, _ in edits)
        enough.append({kind for kind, count in counts.items() if count >= FEWEST_PATIENTS})
    kinds = set.intersection(*enough)
    if not kinds:
        raise _NotOffered(
            f"No organ is edited in {FEWEST_PATIENTS} patients to train on, and in "
            f"{FEWEST_PATIENTS} others to score on."
        )
    return {
        organ for case in (*training, *scoring) for organ in case.edited if kind_of(organ) in kinds
    }


def _notice(candidate: Candidate, report_path: Path) -> str:
    gains = [
        f"{offer.name} {offer.candidate_dice:.2f} against {offer.serving_dice:.2f} "
        f"({offer.patients} patients, p = {offer.p:.2g})"
        for offer in candidate.offers
    ]
    return (
        f"Candidate {candidate.number} has learned from the sign-offs, and has a higher Dice than "
        f"the serving model: {'; '.join(gains)}. Its commissioning report is {report_path}. "
        f"Nothing changes until you run `dicomnode-finetune learning accept {candidate.number}`."
    )
