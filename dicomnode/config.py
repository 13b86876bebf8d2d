"""The configuration file. `etc/dicomnode.toml` describes every key."""

import tomllib
from collections import Counter
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from dicomnode.rtstruct.style import RoiStyle
from inference.device import Device
from inference.manifest import STARTER_MODEL
from inference.patient.record import DEFAULT_STEPS, Method
from inference.refusal import Code, Refusal


def _ae_title(title: str) -> str:
    if not (0 < len(title) <= 16 and title.isascii() and title.isprintable()) or "\\" in title:
        raise ValueError("an AE title has 1 to 16 ASCII characters and no backslash")
    return title


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    return Path(str(info.context), path.expanduser())


def _model_folders(names: object) -> object:
    listed = [names] if isinstance(names, str) else names
    return [model_folder(name) for name in listed] if isinstance(listed, list) else listed


def model_folder(name: str) -> Path | str:
    return STARTER_MODEL if name == "starter" else name


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
AeTitle = Annotated[Text, AfterValidator(_ae_title)]
Folder = Annotated[Path, AfterValidator(_beside_config)]
Models = Annotated[tuple[Folder, ...], BeforeValidator(_model_folders), Field(min_length=1)]
Port = Annotated[int, Field(ge=1, le=65535)]
Seconds = Annotated[float, Field(gt=0, le=86400)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Node(_Section):
    ae_title: AeTitle = "DICOMNODE"
    host: Text = "127.0.0.1"
    port: Port = 11112
    data_dir: Folder
    sign_off_ae_title: AeTitle | None = None
    model: Models = (STARTER_MODEL,)
    device: Device = Device.AUTO
    quiet_s: Seconds = 15
    quiet_after_abort_s: Seconds = 120
    network_timeout_s: Seconds = 60
    job_timeout_s: Seconds = 600


class Adaptation(_Section):
    method: Method = Method.COMBINED
    steps: PositiveInt = DEFAULT_STEPS
    window_days: Annotated[int, Field(ge=0, le=36500)] = 90
    carry_targets: bool = False
    names: Folder | None = None

    @property
    def recipe(self) -> str:
        """What shapes a patient's model."""
        names = self.names.read_bytes() if self.names else b""
        return repr((self.method.value, self.steps, self.carry_targets, names))


class _Source(_Section):
    send_to: tuple[AeTitle, ...] | None = None
    may_sign_off: bool = False
    model: Models | None = None


class HotFolder(_Source):
    name: AeTitle = "FOLDER"
    path: Folder

    @property
    def destinations(self) -> tuple[str, ...]:
        return self.send_to or ()


class Peer(_Source):
    ae_title: AeTitle
    host: Text
    port: Port | None = None
    splits_series: bool = False
    rois: dict[str, RoiStyle] = {}

    @property
    def name(self) -> str:
        return self.ae_title

    @property
    def destinations(self) -> tuple[str, ...]:
        if self.send_to is not None:
            return tuple(dict.fromkeys(self.send_to))
        return (self.ae_title,) if self.port else ()


class Config(_Section):
    node: Node
    peers: tuple[Peer, ...] = Field(min_length=1)
    hot_folders: tuple[HotFolder, ...] = ()
    adaptation: Adaptation = Adaptation()

    @property
    def sources(self) -> tuple[Peer | HotFolder, ...]:
        return (*self.peers, *self.hot_folders)

    def peer(self, ae_title: str) -> Peer | None:
        return next((peer for peer in self.peers if peer.ae_title == ae_title), None)

    def models_for(self, sender: str) -> tuple[Path, ...]:
        own = (source.model for source in self.sources if source.name == sender)
        return next(own, None) or self.node.model

    def destinations_of(self, senders: set[str]) -> set[str]:
        return {to for one in self.sources if one.name in senders for to in one.destinations}

    @model_validator(mode="after")
    def _check_peers(self) -> Self:
        title, count = Counter(source.name for source in self.sources).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{title} is listed twice")
        reachable = {peer.ae_title for peer in self.peers if peer.port}
        for peer in self.sources:
            if not peer.destinations:
                raise ValueError(
                    f"results for {peer.name} would go nowhere: give it send_to, or a peer a port"
                )
            if unknown := set(peer.destinations) - reachable:
                raise ValueError(
                    f"{peer.name} sends to {min(unknown)}, which is no peer with a port"
                )
        return self

    def check_organs(self, organs: set[str]) -> None:
        """A mistyped organ would be ignored, and two of one name confused."""
        for peer in self.peers:
            if unknown := peer.rois.keys() - organs:
                raise Refusal(
                    Code.INVALID_CONFIG,
                    f"Peer {peer.ae_title} styles {min(unknown)}, but the model draws "
                    f"{', '.join(sorted(organs))}.",
                )
            names = [(peer.rois.get(organ, RoiStyle()).name or organ).lower() for organ in organs]
            if len(set(names)) < len(names):
                reason = f"Peer {peer.ae_title} gives two organs one name."
                raise Refusal(Code.INVALID_CONFIG, reason)


def read_config(path: Path) -> Config:
    try:
        keys = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return Config.model_validate(keys, context=path.absolute().parent)
    except OSError as error:
        fault = f"{error.strerror}. Give --config, or set DICOMNODE_CONFIG"
    except UnicodeDecodeError:
        fault = "save the file as UTF-8"
    except tomllib.TOMLDecodeError as error:
        fault = f"not valid TOML: {error}"
    except ValidationError as error:
        fault = "; ".join(
            f"{_key(item['loc'])}{item['msg'].removeprefix('Value error, ')}".replace(
                "Extra inputs are not permitted", "unknown key"
            )
            for item in error.errors()
            if item["loc"] != ("peers",) or error.error_count() == 1
        )
    raise Refusal(Code.INVALID_CONFIG, f"{path}: {fault}.")


def _key(location: tuple[int | str, ...]) -> str:
    parts = [f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location]
    return "".join(parts).removeprefix(".") + ": " * bool(parts)
