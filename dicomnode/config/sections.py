"""The tables of the configuration file. `example.toml` explains each key."""

from enum import StrEnum
from ipaddress import ip_address
from os import uname
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

from dicomnode.config.template_file import TemplateFile
from dicomnode.config.types import (
    TABLE_CONFIG,
    AeTitle,
    ConfigPath,
    Hash,
    Keyword,
    ModelFolders,
    OneOrMore,
    Pattern,
    Port,
    Seconds,
    Styles,
    Text,
)
from inference.model.device import Device
from inference.model.manifest import STARTER_MODEL
from inference.model.patient_record import DEFAULT_STEPS, AdaptationMethod

EmailAddress = Annotated[str, Field(pattern=r"^[^\s@,<>]+@[^\s@,<>]+$")]


class Role(StrEnum):
    """A part of the node that a host may run."""

    LISTENER = "listener"
    WORKER = "worker"


class Section(BaseModel):
    """A table, in which an unknown key is an error."""

    model_config = TABLE_CONFIG


class NodeSettings(Section):
    """The `[node]` table."""

    ae_title: AeTitle = "DICOMNODE"
    host: Text = "127.0.0.1"
    port: Port = 11112
    data_dir: ConfigPath
    sign_off_ae_title: AeTitle | None = None
    model: ModelFolders = (STARTER_MODEL,)
    template: TemplateFile | None = None
    commissioned: OneOrMore[Hash] = ()
    device: Device = Device.AUTO
    quiet_s: Seconds = 15
    quiet_after_abort_s: Seconds = 120
    network_timeout_s: Seconds = 60
    job_timeout_s: Seconds = 600
    database_url: SecretStr | None = None
    name: Annotated[str, Field(pattern=r"^\w[\w.-]{0,63}$")] = uname().nodename
    roles: Annotated[OneOrMore[Role], Field(min_length=1)] = (Role.LISTENER, Role.WORKER)
    lease_s: Seconds = 60

    @property
    def shared(self) -> bool:
        """Whether the node may run on several hosts, which share PostgreSQL and a folder."""
        return self.database_url is not None

    @property
    def renew_every_s(self) -> float:
        """How often a lease is renewed, so that it outlasts a few renewals that fail."""
        return min(self.lease_s / 4, 5)

    def title(self, role: str) -> str:
        """Name a process among all that use the database, the same after every restart."""
        if self.shared:
            return f"{role}@{self.name}"
        return str(role)

    @field_validator("database_url")
    @classmethod
    def _is_postgresql(cls, url: SecretStr) -> SecretStr:
        if not url.get_secret_value().startswith(("postgresql://", "postgres://")):
            raise ValueError("it must start with postgresql://")
        return url

    @model_validator(mode="after")
    def _has_every_role(self) -> Self:
        if not self.shared and set(self.roles) != set(Role):
            raise ValueError("roles needs database_url, through which other hosts do the rest")
        return self


class AdaptationSettings(Section):
    """The `[adaptation]` table."""

    method: AdaptationMethod = AdaptationMethod.COMBINED
    steps: PositiveInt = DEFAULT_STEPS
    window_days: Annotated[int, Field(ge=0, le=36500)] = 90
    carry_targets: bool = False
    names: ConfigPath | None = None

    @property
    def tuning_settings(self) -> str:
        """What shapes a patient's tuned network, besides the sign-off and the general model."""
        return f"{self.method.value}-{self.steps}"


class LearningSettings(Section):
    """The `[learning]` table."""

    enabled: bool = False
    new_patients: PositiveInt = 15
    steps: PositiveInt = 2000


class _Sender(Section):
    send_to: OneOrMore[AeTitle] | None = None
    may_sign_off: bool = False
    model: ModelFolders | None = None
    template: TemplateFile | None = None


class HotFolder(_Sender):
    """A `[[hot_folders]]` table."""

    name: AeTitle = "FOLDER"
    path: ConfigPath

    @property
    def destinations(self) -> tuple[str, ...]:
        """Where the results of its series go."""
        return self.send_to or ()


class OutFolder(Section):
    """An `[[out_folders]]` table."""

    name: AeTitle
    path: ConfigPath
    template: TemplateFile | None = None
    rois: Styles = {}


class Peer(_Sender):
    """A `[[peers]]` table."""

    ae_title: AeTitle
    host: Text
    port: Port | None = None
    tls: bool = False
    splits_series: bool = False
    rois: Styles = {}

    @property
    def name(self) -> str:
        """Its AE title."""
        return self.ae_title

    @property
    def destinations(self) -> tuple[str, ...]:
        """Where the results of its series go: to `send_to`, or else back to it."""
        if self.send_to is not None:
            return tuple(dict.fromkeys(self.send_to))
        if self.port:
            return (self.ae_title,)
        return ()


class Route(Section):
    """A `[[routes]]` table."""

    name: Text
    calling: OneOrMore[AeTitle] = ()
    called: OneOrMore[AeTitle] = ()
    tags: dict[Keyword, OneOrMore[Pattern]] = {}
    contour: bool = True
    look_alikes: bool = False
    model: ModelFolders | None = None
    template: TemplateFile | None = None
    organs: Annotated[OneOrMore[Text], Field(min_length=1)] | None = None
    send_to: Annotated[OneOrMore[AeTitle], Field(min_length=1)] | None = None
    forward_to: OneOrMore[AeTitle] = ()
    seg_to: OneOrMore[AeTitle] = ()
    rois: Styles = {}


class TlsSettings(Section):
    """The `[tls]` table."""

    port: Port = 2762
    certificate: ConfigPath
    key: ConfigPath
    trusted: ConfigPath


class LimitSettings(Section):
    """The `[limits]` table."""

    associations: Annotated[int, Field(ge=2, le=4096)] = 128
    instance_mb: PositiveFloat = 2000
    reserve_mb: NonNegativeFloat = 500


class RetentionSettings(Section):
    """The `[retention]` table."""

    days: PositiveFloat | None = None
    free_gb: PositiveFloat | None = None


class NotifySettings(Section):
    """The `[notify]` table."""

    webhook: SecretStr | None = None
    email_to: OneOrMore[EmailAddress] = ()
    email_from: EmailAddress = "dicomnode@localhost"
    smtp_host: Text = "localhost"
    smtp_port: Port = 25
    smtp_security: Literal["starttls", "tls", "none"] = "starttls"
    smtp_user: Text | None = None
    smtp_password: SecretStr = SecretStr("")
    patient_ids: bool = False

    @field_validator("webhook")
    @classmethod
    def _is_http(cls, url: SecretStr) -> SecretStr:
        if not url.get_secret_value().startswith(("http://", "https://")):
            raise ValueError("it must start with http:// or https://")
        return url


class MetricsSettings(Section):
    """The `[metrics]` table."""

    port: Port
    host: Text = "127.0.0.1"


class WebSettings(Section):
    """The `[web]` table."""

    port: Port
    host: Text = "127.0.0.1"
    certificate: ConfigPath | None = None
    key: ConfigPath | None = None

    @model_validator(mode="after")
    def _keeps_passwords_off_the_wire(self) -> Self:
        if bool(self.certificate) != bool(self.key):
            raise ValueError("give both certificate and key")
        if not (self.certificate or is_loopback(self.host)):
            raise ValueError("a host other than loopback needs a certificate and a key")
        return self


def is_loopback(host: str) -> bool:
    """Return whether a host name or address is this machine's own."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class MonitoringSettings(Section):
    """The `[monitoring]` table."""

    alerts: bool = True
    tolerance_mm: Annotated[float, Field(gt=0, le=20)] = 2.0
    drift_threshold: Annotated[float, Field(ge=2, le=100)] = 11.0
