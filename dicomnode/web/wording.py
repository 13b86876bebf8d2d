"""The node's labels and model names, in words for those who read the page."""

import re
from collections.abc import Iterable

from dicomnode.store import submissions
from dicomnode.store.database import Connection
from dicomnode.store.results import ResultRow
from inference.model.author import Author
from inference.model.patient_record import AdaptationMethod
from inference.pipeline.result import ResultSource

_LABEL_WORDS = {
    ResultSource.AUTO: "Drawn by the general model, which serves all patients.",
    ResultSource.ADAPTED: "Drawn from the contours that were signed off on an earlier scan.",
    ResultSource.GENERAL: "Drawn by the general model, although there is a sign-off under this ID.",
    "UNCOM": "Uncommissioned: the department has not yet tested and accepted this model.",
    "FORCED": "An operator had the series contoured as it was.",
    "CUT": "The edge of the scan cuts an organ off.",
    "CHECK": "Something needs a closer look. The warnings say what.",
}
_REVISION = re.compile(r"R(EV)?\d+")
_METHODS = {
    AdaptationMethod.REGISTRATION: "registration",
    AdaptationMethod.FINE_TUNING: "fine-tuned network",
    AdaptationMethod.COMBINED: "registration and network",
}
_PATIENT_MODEL = re.compile(r"\bpatient ([0-9a-f]{16})\b")


def explain_labels(labels: Iterable[str]) -> dict[str, str]:
    """Return the meaning of each word of some structure sets' labels."""
    meanings = {}
    for word in " ".join(labels).split():
        if _REVISION.fullmatch(word):
            meanings[word] = "It replaces an earlier result for this series."
        elif word in _LABEL_WORDS:
            meanings[word] = _LABEL_WORDS[word]
    return meanings


def describe_author(author: Author) -> str:
    """Say which model drew one organ."""
    if author.method is None:
        return author.model
    return f"Patient's model: {_METHODS[author.method]}"


def describe_authors(connection: Connection, result: ResultRow) -> str:
    """Say which models, and which sign-off, drew a result."""
    authors = result.authors.values()
    general = " and ".join(dict.fromkeys(one.model for one in authors if not one.is_patient_model))
    if not any(author.is_patient_model for author in authors):
        return f"The general model, {general}." if general else ""
    text = f"The patient's own model, from {_describe_sign_off(connection, result.sign_off_id)}."
    if general:
        text += f" The general model, {general}, drew the rest."
    return text


def _describe_sign_off(connection: Connection, number: int | None) -> str:
    if number is None:
        return "an earlier sign-off"
    row = submissions.find_outdated(connection, number)
    if row:
        return f"sign-off {number}, which has since been {row.status}"
    return f"sign-off {number}"


def spell_out_models(text: str) -> str:
    """Reword the name of a patient's model, which is a hash that could be taken for an ID."""
    return _PATIENT_MODEL.sub(r"the patient's own model (hash \1)", text)
