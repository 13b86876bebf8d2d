"""What is known of an organ from its TG-263 name."""

from typing import Literal

Side = Literal["L", "R"]

BODY = "Body"
# These run on beyond any head-and-neck scan, so where their contour stops is a convention.
OPEN_ENDED = frozenset({"SpinalCord", "SpinalCanal", "Esophagus", BODY})


def side_of(name: str) -> Side | None:
    return "L" if name.endswith("_L") else "R" if name.endswith("_R") else None


def other_side(name: str) -> str:
    """An organ without a side is its own."""
    return name[:-1] + {"L": "R", "R": "L"}[name[-1]] if side_of(name) else name


def mirror_order(names: list[str]) -> list[int] | None:
    """For each organ, which one it becomes in a mirror; None if one lacks its other side."""
    mirrored = list(map(other_side, names))
    return [names.index(name) for name in mirrored] if set(mirrored) == set(names) else None
