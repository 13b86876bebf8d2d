"""The whole configuration, and what must hold between its tables."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import Field, model_validator

from dicomnode.config import sections
from dicomnode.config.sections import HotFolder, MonitoringSettings, OutFolder, Peer, Route
from dicomnode.config.template import EVERY_ORGAN, ModelList, Template
from dicomnode.config.types import did_you_mean

# Stands for the route of a series that none fits.
NO_ROUTE = Route.model_construct(name="")


class Way(NamedTuple):
    """How the series of one sender reach one destination by one route."""

    route: Route
    destination: str
    template: Template
    models: ModelList


class Config(sections.Section):
    """The configuration file."""

    node: sections.NodeSettings
    peers: tuple[Peer, ...] = Field(min_length=1)
    hot_folders: tuple[HotFolder, ...] = ()
    out_folders: tuple[OutFolder, ...] = ()
    routes: tuple[Route, ...] = ()
    tls: sections.TlsSettings | None = None
    limits: sections.LimitSettings = Field(default={}, validate_default=True)
    retention: sections.RetentionSettings = Field(default={}, validate_default=True)
    notify: sections.NotifySettings = Field(default={}, validate_default=True)
    metrics: sections.MetricsSettings | None = None
    web: sections.WebSettings | None = None
    adaptation: sections.AdaptationSettings = Field(default={}, validate_default=True)
    monitoring: MonitoringSettings = Field(default={}, validate_default=True)
    learning: sections.LearningSettings = Field(default={}, validate_default=True)

    @property
    def sources(self) -> tuple[Peer | HotFolder, ...]:
        """All that may send series to the node."""
        return (*self.peers, *self.hot_folders)

    @property
    def destinations(self) -> dict[str, Peer | OutFolder]:
        """All that the node can send to, by name."""
        listening = {peer.name: peer for peer in self.peers if peer.port}
        return listening | {folder.name: folder for folder in self.out_folders}

    @property
    def ae_titles(self) -> list[str]:
        """The AE titles that the node answers to."""
        titles = [self.node.ae_title]
        if self.node.sign_off_ae_title:
            titles.append(self.node.sign_off_ae_title)
        for route in self.routes:
            titles += route.called
        return list(dict.fromkeys(titles))

    @property
    def ways(self) -> list[Way]:
        """Every way by which contours can reach a destination."""
        ways = []
        for source in self.sources:
            for route in (*self.routes, NO_ROUTE):
                if route.calling and source.name not in route.calling:
                    continue
                if route.contour:
                    names = [*(route.send_to or source.destinations), *route.seg_to]
                    ways += [self.way(source, route, name) for name in names]
                if not route.called and not route.tags:
                    break
        return ways

    @property
    def templates(self) -> list[Template]:
        """Every template that the config names."""
        tables = (self.node, *self.sources, *self.out_folders, *self.routes)
        return list(filter(None, (table.template for table in tables)))

    @property
    def default_models(self) -> ModelList:
        """The node's own models, with those that its template names."""
        return (self.node.template or EVERY_ORGAN).model_list(self.node.model)

    @property
    def model_folders(self) -> list[Path]:
        """Every model that the config or a template names."""
        folders = set(self.node.model)
        for table in (*self.sources, *self.routes):
            folders.update(table.model or ())
        for template in self.templates:
            folders.update(folder for _, folder in template.models)
        return sorted(folders)

    def way(self, source: Peer | HotFolder, route: Route, destination: str) -> Way:
        """Return the template and models for a destination. The most particular setting counts."""
        template = (
            route.template
            or self.destinations[destination].template
            or source.template
            or self.node.template
            or EVERY_ORGAN
        )
        if route.organs:
            template = template.only_organs(route.organs)
        models = template.model_list(route.model or source.model or self.node.model)
        return Way(route, destination, template, models)

    def peer(self, ae_title: str) -> Peer | None:
        """Return the peer with this AE title, if it is listed."""
        return next((peer for peer in self.peers if peer.ae_title == ae_title), None)

    def source(self, name: str) -> Peer | HotFolder | None:
        """Return the peer or hot folder of this name, if it is listed."""
        return next((source for source in self.sources if source.name == name), None)

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_unique(one.name for one in (*self.sources, *self.out_folders))
        _check_unique(route.name for route in self.routes)
        if self.node.sign_off_ae_title == self.node.ae_title:
            raise ValueError("sign_off_ae_title must differ from ae_title")
        for source in self.sources:
            if not source.destinations:
                raise ValueError(
                    f"results for {source.name} would go nowhere: give it send_to, or a peer a port"
                )
            self._check_reachable(source.name, source.destinations)
        for peer in self.peers:
            if peer.tls and not self.tls:
                raise ValueError(f"{peer.name} uses TLS, but there is no [tls] table")
        self._check_routes()
        self._check_folders()
        return self

    def _check_reachable(self, who: str, names: Iterable[str]) -> None:
        unknown = set(names) - self.destinations.keys()
        if unknown:
            hint = did_you_mean(min(unknown), list(self.destinations))
            raise ValueError(
                f"{who} sends to {min(unknown)}, which is no peer with a port or out folder{hint}"
            )

    def _check_routes(self) -> None:
        sources = [source.name for source in self.sources]
        for place, route in enumerate(self.routes):
            who = f"route {route.name}"
            self._check_reachable(who, (*(route.send_to or ()), *route.forward_to, *route.seg_to))
            unknown = set(route.calling).difference(sources)
            if unknown:
                hint = did_you_mean(min(unknown), sources)
                raise ValueError(f"{who} is for {min(unknown)}, which is no listed source{hint}")
            for earlier in self.routes[:place]:
                if _shadows(earlier, route, self.node.ae_title):
                    raise ValueError(f"{who} is never reached: move it above {earlier.name}")

    def _check_folders(self) -> None:
        for hot in self.hot_folders:
            for written in (self.node.data_dir, *(out.path for out in self.out_folders)):
                if written.resolve().is_relative_to(hot.path.resolve()):
                    raise ValueError(f"the node would read {written} back through {hot.name}")


def _check_unique(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{name} is listed twice")


def _shadows(first: Route, second: Route, usual_title: str) -> bool:
    """Return whether `first` fits every series that `second` does."""
    if first.calling and not (second.calling and set(second.calling) <= set(first.calling)):
        return False
    if not set(second.called or [usual_title]) <= set(first.called or [usual_title]):
        return False
    return first.tags.items() <= second.tags.items()
