"""From a volume and its routes to the files that each destination is to get."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from dicomnode.config import Config
from dicomnode.config.template import Template
from dicomnode.dicom.ct.stack import Stack
from dicomnode.dicom.export import ResultExporter
from dicomnode.dicom.rtstruct.label import label_of
from dicomnode.dicom.rtstruct.style import RoiStyle
from dicomnode.jobs.select_model import Segmenter
from dicomnode.rules.apply_template import apply_template
from dicomnode.rules.routing import ResolvedRoute, ResultKind, RouteOutput
from dicomnode.store import results
from dicomnode.store.columns import OrganSummary
from dicomnode.store.database import Database
from dicomnode.store.results import Draft, ResultRow
from dicomnode.store.series import SeriesRow
from dicomnode.store.sign_offs import ModelChoice
from inference.anatomy.findings import Finding
from inference.errors import Refusal
from inference.hashing import record_v1, sha256_v1
from inference.image.geometry import Volume
from inference.model.author import Author
from inference.pipeline.model_set import ModelSet
from inference.pipeline.result import Result
from inference.stopwatch import Stopwatch


@dataclass(frozen=True)
class BuiltResults:
    """The outcome of one run.

    `drawn` is all that the latest route's models drew, and `sent` the part that it uses.
    `problems` has a sentence for each file that could not be made.
    """

    drawn: Result
    sent: Result
    drafts: list[Draft]
    problems: list[str]


@dataclass(frozen=True)
class _ResultToSend:
    """What one set of models and one template have made, and whose work it is."""

    exporter: ResultExporter
    authors: Mapping[str, Author]
    sign_off_id: int | None


class ResultBuilder:
    """Segments a scan once for each set of models, and encodes it for each destination."""

    def __init__(self, config: Config, database: Database, segmenter: Segmenter) -> None:
        self._config = config
        self._database = database
        self._segmenter = segmenter

    def build(
        self,
        row: SeriesRow,
        stack: Stack,
        volume: Volume,
        routes: Sequence[ResolvedRoute],
        choice: ModelChoice,
        stopwatch: Stopwatch,
    ) -> BuiltResults:
        """Make a draft for each destination that does not already have this result.

        A destination follows the latest route that names it.
        """
        route_of = {}
        for resolved in routes:
            for output in resolved.outputs:
                route_of[output] = resolved
        ways = {output: one.ways[output.destination] for output, one in route_of.items()}
        latest = routes[-1].main_way

        drawn = {}
        made = {}
        for way in [*ways.values(), latest]:
            general = self._segmenter.general_models(way.models)
            if way.models not in drawn:
                with stopwatch.timing("segment_s"):
                    result = self._segmenter.segment(general, choice, volume)
                accepted = self._config.node.commissioned
                drawn[way.models] = mark_uncommissioned(result, general, accepted)
            if (way.models, way.template) not in made:
                with stopwatch.timing("write_s"):
                    filled = apply_template(way.template, drawn[way.models], volume, general.organs)
                made[way.models, way.template] = _ResultToSend(
                    ResultExporter(stack, filled.result, filled.rois),
                    authors_of(filled.result, general),
                    choice.sign_off,
                )

        with self._database.connect() as connection:
            published = results.published_of_series(connection, row.id)
        drafts: list[Draft] = []
        problems = []
        with stopwatch.timing("write_s"):
            for output, resolved in route_of.items():
                earlier = [result for result in published if result.output == output]
                to_send = made[ways[output].models, ways[output].template]
                try:
                    draft = _draft(output, resolved, to_send, row.forced, earlier, drafts)
                except Refusal:
                    # highdicom is stricter about a CT than any TPS is.
                    if output.kind is not ResultKind.SEG:
                        raise
                    problems.append(f"No SEG for {output.destination} could be made of this CT")
                    continue
                if draft:
                    drafts.append(draft)
        sent = made[latest.models, latest.template].exporter.result
        return BuiltResults(drawn[latest.models], sent, drafts, problems)


def mark_uncommissioned(result: Result, general: ModelSet, accepted: Collection[str]) -> Result:
    """Note on a result which of its general models the config's `commissioned` does not list.

    A patient's tuned network draws only if its base is in `general`, and so is covered too.
    """
    unaccepted = [digest for digest in general.digests if digest not in accepted]
    return replace(result, uncommissioned=tuple(unaccepted))


def messages_of(stack: Stack, result: Result) -> list[Finding | str]:
    """Return a result's findings and notes, after the faults of its scan that were overruled."""
    return [*(fault.description for fault in stack.overridable_faults), *result.messages]


def authors_of(result: Result, general: ModelSet) -> dict[str, Author]:
    """Return who drew each organ, and who answers for each that was left without a contour."""
    authors = dict(result.authors)
    patient_model = next((author for author in authors.values() if author.is_patient_model), None)
    for finding in result.findings:
        organ = finding.organ
        if patient_model and (organ in result.appearances or organ in result.gone):
            authors.setdefault(organ, patient_model)
        elif organ in general.organs:
            authors.setdefault(organ, general.author_of(organ))
    return authors


def summarise_organs(result: Result) -> dict[str, OrganSummary]:
    """Return what the database keeps of each organ of a result."""
    organs = {}
    for organ, mask in result.masks.items():
        volume_ml = round(mask.volume_ml(result.geometry), 2)
        organs[organ] = OrganSummary(result.authors[organ], volume_ml, result.remarks.get(organ))
    return organs


def fingerprint(
    stack: Stack, result: Result, template: Template, styles: Mapping[str, RoiStyle]
) -> str:
    """Hash all that shapes a result, so that a destination is not sent the same one twice."""
    styled = []
    for organ, style in sorted(styles.items()):
        fields = {"name": style.name, "colour": style.colour, "type": style.type}
        styled.append((organ, record_v1("RoiStyle", fields)))
    inputs: list[object] = [stack.digest, result.models, styled]
    # An optional input counts only where it is set, so that stored fingerprints stay valid.
    if template.file:
        inputs.append(template.digest)
    elif template.structures:
        inputs.append(tuple(template.by_name))
    if result.uncommissioned:
        inputs.append(result.uncommissioned)
    return sha256_v1(tuple(inputs))


def _draft(
    output: RouteOutput,
    resolved: ResolvedRoute,
    to_send: _ResultToSend,
    forced: bool,
    earlier: Sequence[ResultRow],
    other_drafts: Sequence[Draft],
) -> Draft | None:
    """Return the draft for one output, or None if the last of its `earlier` results is the same."""
    exporter = to_send.exporter
    result = exporter.result
    styles = resolved.styles[output.destination]
    template = resolved.ways[output.destination].template
    own_fingerprint = fingerprint(exporter.stack, result, template, styles)
    if earlier and earlier[-1].fingerprint == own_fingerprint:
        return None
    label = label_of(result, forced=forced, version=len(earlier) + 1)
    # Destinations with equal styles share one object.
    for other in other_drafts:
        if (other.fingerprint, other.full_label, other.kind) == (
            own_fingerprint,
            label.full,
            output.kind,
        ):
            return replace(other, destination=output.destination)
    if output.kind is ResultKind.SEG:
        uid, file = exporter.segmentation(label, styles)
    else:
        uid, file = exporter.structure_set(label, styles)
    return Draft(
        output.destination,
        output.kind,
        own_fingerprint,
        uid,
        label.short,
        label.full,
        to_send.authors,
        messages_of(exporter.stack, result),
        to_send.sign_off_id,
        file,
    )
