"""A model is commissioned once the config lists its hash."""

from collections.abc import Collection
from dataclasses import replace

from inference.panel import Panel, Result


def marked(result: Result, general: Panel, accepted: Collection[str]) -> Result:
    """A patient's own model cannot be tested beforehand, and stands or falls with `general`."""
    digests = dict.fromkeys(engine.manifest.digest for engine in general.engines)
    return replace(result, uncommissioned=tuple(d for d in digests if d not in accepted))
