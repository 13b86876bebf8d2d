"""`manifest.json`: what a model folder holds, and what the model learned from."""

import hashlib
from collections.abc import Iterable
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from inference.durable import DEFAULT_MODE, write_durably
from inference.errors import Code, Refusal
from inference.hashing import encode_v1
from inference.model import imported_names
from inference.model.digest import MANIFEST_V1, digest_v1
from inference.model.json_record import JsonRecord

FILE_NAME = "manifest.json"
STARTER_MODEL = Path(__file__).parents[1] / "starter"

# Organ names become file names and DICOM values.
PlainName = Annotated[str, Field(pattern=r"^\w[\w .+-]{0,63}$")]
Vector = tuple[float, float, float]
Spacing = tuple[PositiveFloat, PositiveFloat, PositiveFloat]
Shape = tuple[PositiveInt, PositiveInt, PositiveInt]
Channels = tuple[tuple[PlainName] | tuple[PlainName, PlainName], ...]


def _added_later(default: Any) -> Any:
    """Declare a field that is written, and hashed, only where it is set. Older hashes then hold."""
    return Field(default=default, exclude_if=lambda value: value == default, repr=False)


class TypicalOrgan(JsonRecord):
    """An organ that the locator finds, and how it typically looked in training."""

    name: PlainName
    cases: PositiveInt
    volume_ml: PositiveFloat
    centre_mm: Vector


class Graph(JsonRecord):
    """An ONNX file in the model's folder."""

    file: PlainName
    sha256: str


class NetworkDesign(JsonRecord):
    """A network that maps (1, 1, z, y, x) HU on an upright grid to a logit per channel.

    A channel holds one organ, or the two sides of a pair, which are split afterwards.

    `resolution_mm` (x, y, z) is the sharpness of the scans that this network learned from, where
    it differs from the model's. `regions` lists the organs that a refiner draws together in one
    window, such as those of one orbit; without it, each organ gets a window of its own.
    `branches` counts the further decoders that have been added to a "unet" to teach it organs.
    """

    network: Literal["unet", "densenet", "residual-unet", "plain-unet"]
    widths: tuple[PositiveInt, ...]
    range_hu: tuple[float, float] | None = None
    channels: Channels = Field(min_length=1)
    spacing_zyx_mm: Spacing
    window_zyx: Shape
    overlap: float = Field(default=0.2, ge=0, lt=1)
    resolution_mm: Vector | None = _added_later(None)
    regions: tuple[tuple[PlainName, ...], ...] = _added_later(())
    branches: NonNegativeInt = _added_later(0)

    @model_validator(mode="after")
    def _regions_hold_each_organ_once(self) -> Self:
        if self.regions and sorted(chain(*self.regions)) != sorted(self.organ_names):
            raise ValueError("`regions` must hold each organ of `channels` once")
        return self

    @property
    def organs_by_window(self) -> tuple[tuple[str, ...], ...]:
        """The organs that a refiner draws in each of its windows."""
        return self.regions or tuple((name,) for name in self.organ_names)

    @property
    def organ_names(self) -> list[str]:
        """The organs of every channel, in order."""
        return list(chain(*self.channels))

    @property
    def window_mm(self) -> Vector:
        """The window along x, y and z, from the first voxel's centre to the last's."""
        z, y, x = ((n - 1) * mm for n, mm in zip(self.window_zyx, self.spacing_zyx_mm, strict=True))
        return x, y, z


class Stage(JsonRecord):
    """A trained design. The logits of several graphs are averaged."""

    kind: Literal["trained"] = "trained"
    design: NetworkDesign
    graphs: tuple[Graph, ...] = Field(min_length=1)
    steps: int


class EdgeRule(JsonRecord):
    """How an organ's surface follows the CT at its full resolution.

    It gives way to tissue below `low_hu` or above `high_hu`. With `grows`, it also moves out into
    tissue between the two, which suits only an organ that is unlike all around it.

    The pieces of a thin organ that is `unbroken` are joined. So is the gap to the organ that it
    `reaches`, as a nerve does the chiasm.
    """

    low_hu: float = -10_000
    high_hu: float = 100_000
    grows: bool = False
    unbroken: bool = False
    reaches: PlainName | None = None


class Resampling(JsonRecord):
    """How nnU-Net resamples: its spline orders, and whether slices go one by one.

    With `separate_z` None, the spacing decides that.
    """

    order: int = Field(ge=0, le=5)
    order_z: int = Field(ge=0, le=5)
    separate_z: bool | None


class NnUnetPart(JsonRecord):
    """An nnU-Net configuration. Its graphs map a normalised patch to class scores.

    `orientation` names where the x, y and z indices of its training files grew towards. Spacing,
    patch and mirror axes are in the order of `transpose`. `organs` gives each organ's labels.
    """

    model_config = ConfigDict(serialize_by_alias=True)

    source: str
    graphs: tuple[Graph, ...] = Field(min_length=1)
    # As in plans.json, and its number of outputs: enough to train on from a graph's weights.
    architecture: dict[str, Any]
    classes: PositiveInt
    stored_organs: dict[PlainName, tuple[int, ...]] = Field(min_length=1, alias="organs")
    regions_class_order: tuple[int, ...] | None
    orientation: str = Field(pattern="^[LRAPSI]{3}$")
    transpose: tuple[int, int, int]
    spacing_mm: tuple[PositiveFloat | None, PositiveFloat, PositiveFloat]
    patch: Shape
    mirror_axes: tuple[Literal[0, 1, 2], ...]
    step: float = Field(default=0.5, gt=0, le=1)
    # None for both stands for each scan's own mean and deviation.
    range_hu: tuple[float, float] | None
    mean_and_deviation_hu: tuple[float, float] | None
    scan_resampling: Resampling
    score_resampling: Resampling
    # The part of the scan that it is shown, placed like the organs' `centre_mm`. None is all.
    field_mm: tuple[Vector, Vector] | None = None

    @property
    def organs(self) -> dict[str, tuple[int, ...]]:
        """Each organ's labels, under its true name.

        The hash covers the stored names, so they stay.
        """
        return imported_names.corrected(self.source, self.stored_organs)


class ImportedSegmenter(JsonRecord):
    """A segmenter made of one or more nnU-Net configurations."""

    kind: Literal["nnunet"] = "nnunet"
    parts: tuple[NnUnetPart, ...] = Field(min_length=1)


class TrainingRecord(JsonRecord):
    """What a model learned from.

    `pseudo_contours` counts, per organ, the cases where a network drew it and no person did.
    `cases` are those of its last training, and `patients` those of every training that made it.
    """

    recipe: str
    data: str
    cases: PositiveInt
    resolution_mm: Vector
    minutes: float
    device: str
    finished: date
    continued_from: str | None = None
    pseudo_contours: dict[str, int] = Field(default_factory=dict)
    patients: PositiveInt | None = _added_later(None)

    @property
    def patients_seen(self) -> int:
        """How many patients it has seen. Where that was not recorded, each case counts as one."""
        return self.patients or self.cases


class Scores(JsonRecord):
    """Mean Dice per organ on cases that the model did not train on."""

    data: str
    cases: PositiveInt
    dice: dict[str, float]


class Manifest(JsonRecord):
    """A model's networks, its organs, and how it was trained.

    The locator sees the whole scan, the segmenter the head and neck, a refiner a small region.

    `never_scored` names the organs whose labels a model made, and that nobody has compared with a
    person's contours.
    """

    format_version: Literal[1] = 1
    name: PlainName
    organs: tuple[TypicalOrgan, ...] = Field(min_length=1)
    locator: Stage
    segmenter: Stage | ImportedSegmenter = Field(discriminator="kind")
    refiners: tuple[Stage, ...] = ()
    edges: dict[PlainName, EdgeRule] = _added_later({})
    training: TrainingRecord
    scores: Scores | None = None
    never_scored: tuple[PlainName, ...] = _added_later(())

    @model_validator(mode="after")
    def _organs_are_described(self) -> Self:
        described = {organ.name for organ in self.organs}
        for stage in (self.locator, self.segmenter, *self.refiners):
            if isinstance(stage, Stage):
                unknown = set(stage.design.organ_names) - described
                if unknown:
                    raise ValueError(f"a network draws {min(unknown)}, which `organs` lacks")
        return self

    @property
    def organ_names(self) -> list[str]:
        """What the model draws. An imported one borrows a locator that knows other organs."""
        if isinstance(self.segmenter, ImportedSegmenter):
            return sorted(name for part in self.segmenter.parts for name in part.organs)
        return [organ.name for organ in self.organs]

    @property
    def digest(self) -> str:
        """The hash of all that shapes the contours. A new name or score leaves it alone."""
        return digest_v1(self, MANIFEST_V1, encode_v1(self.training.resolution_mm))

    @property
    def graphs(self) -> list[Graph]:
        """Every ONNX file of the model."""
        graphs = list(self.locator.graphs)
        if isinstance(self.segmenter, Stage):
            graphs += self.segmenter.graphs
        else:
            for part in self.segmenter.parts:
                graphs += part.graphs
        for refiner in self.refiners:
            graphs += refiner.graphs
        return graphs


def read_manifest(folder: Path) -> Manifest:
    """Read a model folder's manifest, or refuse a folder without a valid one."""
    path = folder / FILE_NAME
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except OSError as error:
        raise Refusal(
            Code.INVALID_MODEL, f"{path}: {error.strerror}. Give a model folder."
        ) from error
    except ValidationError as error:
        fault = error.errors()[0]
        raise Refusal(
            Code.INVALID_MODEL,
            f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}. "
            "The model is damaged, or was made by a newer dicomnode.",
        ) from error


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write the manifest, which makes `folder` a model. Write its graphs first."""
    text = manifest.model_dump_json(indent=2) + "\n"
    write_durably(folder / FILE_NAME, text.encode(), DEFAULT_MODE)


def write_graph(path: Path, content: bytes) -> Graph:
    """Write an ONNX file, and return its entry for the manifest."""
    path.write_bytes(content)
    return Graph(file=path.name, sha256=hashlib.sha256(content).hexdigest())


def read_graph(folder: Path, graph: Graph) -> bytes:
    """Return the content of an ONNX file, or refuse one that does not have its hash."""
    path = folder / graph.file
    if path.is_file():
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() == graph.sha256:
            return content
    raise Refusal(
        Code.INVALID_MODEL,
        f"{path} is missing or does not match the manifest's hash. Copy the model again.",
    )


def copy_graphs(graphs: Iterable[Graph], source: Path, target: Path) -> None:
    """Copy ONNX files from one model folder to another, and refuse any that is damaged."""
    for graph in graphs:
        write_graph(target / graph.file, read_graph(source, graph))
