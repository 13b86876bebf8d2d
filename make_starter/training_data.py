"""From the two data sets to the cases that the starter's networks learn from, step by step."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import nn

from finetune.data.cohort import PreparedCase, store_scan, with_labels
from finetune.train.export import load_network
from finetune.train.plan import StagePlan
from inference.image.geometry import Geometry, Volume
from inference.image.mask import Mask
from inference.model.manifest import Stage, read_manifest
from make_starter import recipe, teacher, template
from make_starter.labels import Labelled, label_case
from make_starter.networks import new_network
from make_starter.painting.canvas import Distances
from make_starter.painting.scans import Head, paint_scan, small_organs
from make_starter.registration import BOUNDS_MM, Features, TemplateWarp
from make_starter.sources import OBSERVERS, Sources
from make_starter.store import Store

_TEMPLATE_SPACING_MM = 1.25
_TEMPLATE_RANGE_HU = (-1000, 1800)


@dataclass(frozen=True)
class TrainingData:
    """Each step runs when its result is first needed.

    `parent` is the model folder of the first round, whose networks the second starts from.
    """

    sources: Sources
    store: Store
    parent: Path | None = None

    @property
    def steps(self) -> dict[str, int]:
        return recipe.FURTHER_STEPS if self.parent else recipe.STEPS

    def parent_stage(self, name: str) -> Stage | None:
        """The parent's network of that name."""
        if not self.parent:
            return None
        manifest = read_manifest(self.parent)
        stages = manifest.locator, manifest.segmenter, *manifest.refiners
        return next(
            stage
            for stage in stages
            if isinstance(stage, Stage) and stage.graphs[0].file == f"{name}.onnx"
        )

    def start_network(self, plan: StagePlan, name_in_parent: str) -> nn.Module:
        """A new network, with the parent's weights if there is a parent."""
        network = new_network(plan)
        if self.parent and (stage := self.parent_stage(name_in_parent)):
            theirs = [names[0] for names in stage.design.channels]
            ours = [names[0] for names in plan.design.channels]
            teacher.copy_weights(load_network(self.parent, stage), theirs, network, ours)
        return network

    @cached_property
    def contoured(self) -> dict[str, PreparedCase]:
        """The training scans, with people's contours only."""

        def prepare(name: str) -> PreparedCase:
            return teacher.prepare_source_case(
                self.sources, name, self.store.folder / "cases" / name
            )

        return self.store.for_each("cases", self.sources.cases, prepare)

    @cached_property
    def trained_teacher(self) -> nn.Module:
        with self.store.lock("teacher"):
            cases, checkpoint = list(self.contoured.values()), self.store.folder / "teacher.pt"
            network = self.start_network(teacher.PLAN, "segmenter")
            teacher.train_teacher(network, cases, self.steps["teacher"], checkpoint)
            return network

    @cached_property
    def drawn(self) -> dict[str, dict[str, Mask]]:
        """What the teacher draws in each scan."""
        return self.store.for_each(
            "drawn",
            self.sources.cases,
            lambda n: teacher.draw(self.trained_teacher, self.contoured[n]),
        )

    @cached_property
    def whole_heads(self) -> list[str]:
        return [name for name, case in self.contoured.items() if template.is_whole_head(case)]

    @cached_property
    def template_features(self) -> Features:
        return self.store.once(
            "template", lambda: template.build_template(list(map(self._member, self.whole_heads)))
        )

    def warps(self, names: list[str]) -> dict[str, TemplateWarp]:
        return self.store.for_each(
            "warps",
            names,
            lambda name: template.register_to(self.template_features, self._member(name)),
        )

    @cached_property
    def average_head(self) -> Volume:
        """The template in Hounsfield units."""

        def average() -> Volume:
            grid = Geometry.upright(BOUNDS_MM, [_TEMPLATE_SPACING_MM] * 3)
            volumes = (self.contoured[name].scan.read() for name in self.whole_heads)
            scans = (
                Features(
                    np.asarray(each.hu, np.float32).clip(*_TEMPLATE_RANGE_HU)[None], each.geometry
                )
                for each in volumes
            )
            warps = self.warps(self.whole_heads).values()
            return Volume(template.mean_in_template(scans, warps, grid).values[0], grid)

        return self.store.once("average-head", average)

    @cached_property
    def labelled(self) -> list[Labelled]:
        """The training scans, with every organ."""
        warps = self.warps(self.sources.cases)

        def label(name: str) -> Labelled:
            folder = self.store.folder / "labelled" / name
            return label_case(self.contoured[name], self.drawn[name], warps[name], folder)

        return list(self.store.for_each("labelled", self.sources.cases, label).values())

    @cached_property
    def painted(self) -> list[PreparedCase]:
        """Simulated 1 mm scans of the skull base."""
        warps = self.warps(self.whole_heads)

        def paint(number: str) -> PreparedCase:
            rng = np.random.default_rng(int(number))
            name = self.whole_heads[rng.integers(len(self.whole_heads))]
            head = Head(self.contoured[name].scan.read(), warps[name])
            shapes = self._true_shapes[int(number) % len(self._true_shapes)]
            scan = paint_scan(rng, shapes, head, self.average_head)
            stored = store_scan(scan.volume, self.store.folder / "painted" / number)
            case = PreparedCase(number, number, stored, {})
            case = with_labels(case, scan.masks, scan.volume.geometry, pseudo=True)
            return replace(case, absent=frozenset(recipe.SMALL_ORGANS) - scan.masks.keys())

        numbers = list(map(str, range(recipe.PAINTED_SCANS)))
        return list(self.store.for_each("painted", numbers, paint).values())

    @cached_property
    def _true_shapes(self) -> list[dict[str, Distances]]:
        sets = (
            small_organs(self.sources.read_shapes(scan, (observer,)))
            for scan in self.sources.shape_scans
            for observer in OBSERVERS
        )
        return [shapes for shapes in sets if shapes]

    def _member(self, name: str) -> template.Member:
        volume = self.contoured[name].scan.read()
        return template.Member.of(volume, teacher.one_of_each(self.drawn[name]))
