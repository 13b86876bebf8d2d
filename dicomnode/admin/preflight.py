"""Checking that the node will work here. `serve` and a reload run the quick checks among these."""

import shutil
import socket
import ssl
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dicomnode.admin import notifier
from dicomnode.config import Config, Peer, Role
from dicomnode.config.check_models import check_organs
from dicomnode.jobs.out_folder import check_mounted
from dicomnode.network import sender, tls
from dicomnode.network.ports import Address, listen_on
from dicomnode.store import database, process_lock
from inference.anatomy.names import read_name_map
from inference.errors import Code, Refusal
from inference.model.manifest import read_graph, read_manifest

_SHARED_FILE_SYSTEMS = ("nfs", "nfs4", "cifs", "smb3", "fuse.sshfs", "ceph", "fuse.glusterfs")


class CheckResult(NamedTuple):
    """One result of `dicomnode check`. The detail may have several lines."""

    subject: str
    passed: bool
    detail: str


def check_before_serving(config: Config) -> None:
    """Refuse a config whose certificates, name map or models cannot be used."""
    if config.tls:
        tls.context_for(config.tls, server=True)
    web = config.web
    if web and web.certificate and web.key:
        tls.load_identity(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), web.certificate, web.key)
    if Role.WORKER in config.node.roles:
        check_organs(config)
        read_name_map(config.adaptation.names)
        for folder in config.model_folders:
            for graph in read_manifest(folder).graphs:
                read_graph(folder, graph)


def check_ports_free(config: Config, taken_by: Config | None = None) -> None:
    """Refuse if a port cannot be opened.

    `taken_by` is the config of the running node, whose ports it will give up.
    """
    own = {port for _, port in _addresses(taken_by)} if taken_by else set()
    addresses = _addresses(config)
    if len({port for _, port in addresses}) < len(addresses):
        raise Refusal(Code.INVALID_CONFIG, "Two of the node's services have one port.")
    with ExitStack() as held:
        for host, port in addresses:
            held.enter_context(listen_on((host, 0 if port in own else port)))


def check_all(config: Config, *, notify: bool, benchmark: bool) -> Iterator[CheckResult]:
    """Run every check in turn.

    With `notify`, send a test email and webhook. With `benchmark`, compare and time each model.
    """
    for subject, check in _checks(config, notify, benchmark).items():
        try:
            yield CheckResult(subject, True, check())
        except Refusal as refusal:
            yield CheckResult(subject, False, refusal.reason)
        except (OSError, *database.UNAVAILABLE) as error:
            detail = database.describe_error(error)
            if isinstance(error, OSError) and error.filename:
                detail = f"{error.filename}: {detail}"
            yield CheckResult(subject, False, detail)


def _checks(config: Config, notify: bool, benchmark: bool) -> dict[str, Callable[[], str]]:
    """Return each check by its subject. A check returns what it found, or raises."""
    checks: dict[str, Callable[[], str]] = {
        "config": partial(_check_config, config),
        "disk": partial(_check_disk, config),
        "database": partial(_check_database, config),
        "ports": partial(_check_ports, config),
    }
    if Role.WORKER in config.node.roles:
        for folder in config.model_folders:
            checks[f"model {folder.name}"] = partial(_check_model, config, folder, benchmark)
    if config.tls:
        checks["certificate"] = partial(_check_certificate, config.tls.certificate)
    for peer in config.peers:
        checks[f"peer {peer.name}"] = partial(_check_peer, config, peer)
    for hot_folder in config.hot_folders:
        checks[f"folder {hot_folder.name}"] = partial(_check_readable, hot_folder.path)
    for out_folder in config.out_folders:
        checks[f"folder {out_folder.name}"] = partial(_check_writable, out_folder.path)
    checks["notices"] = partial(_check_notices, config, notify)
    return checks


def _addresses(config: Config) -> list[Address]:
    addresses = []
    if Role.LISTENER in config.node.roles:
        addresses.append((config.node.host, config.node.port))
        if config.tls:
            addresses.append((config.node.host, config.tls.port))
    for service in config.metrics, config.web:
        if service:
            addresses.append((service.host, service.port))
    return addresses


def _failed(reason: str) -> Refusal:
    return Refusal(Code.INVALID_CONFIG, reason)


def _check_config(config: Config) -> str:
    check_before_serving(config)
    return f"{len(config.peers)} peers, {len(config.routes)} routes"


def _check_disk(config: Config) -> str:
    node = config.node
    process_lock.check_user(node)
    folder = node.data_dir.resolve()
    while not folder.exists():
        folder = folder.parent
    _check_writable(folder)
    kind = _file_system_of(folder)
    if kind in _SHARED_FILE_SYSTEMS and not node.shared:
        raise _failed(f"{folder} is on {kind}, where SQLite is unsafe. Use a local disk.")
    free = shutil.disk_usage(folder).free
    if free < config.limits.reserve_mb * 1e6:
        raise _failed(f"Only {free / 1e6:.0f} MB is free in {folder}, so nothing would be stored.")
    return f"{free / 1e9:.1f} GB free in {folder}"


def _file_system_of(folder: Path) -> str:
    kinds: dict[str, str] = {}
    for line in Path("/proc/mounts").read_text().splitlines():
        _, mount_point, kind, *_ = line.split()
        if folder.is_relative_to(mount_point):
            kinds.setdefault(mount_point, kind)
    return kinds[max(kinds, key=len)]


def _check_database(config: Config) -> str:
    if not database.exists(config.node):
        return "SQLite, to be made at the first start"
    engine = database.open_database(config.node)
    state = "up to date" if database.is_migrated(engine) else "to be set up at the next start"
    return f"{'PostgreSQL' if config.node.shared else 'SQLite'}, {state}"


def _check_ports(config: Config) -> str:
    running = process_lock.is_running(config.node)
    check_ports_free(config, config if running else None)
    listed = ", ".join(f"{host}:{port}" for host, port in _addresses(config)) or "none"
    return f"{listed} ({'the node is running' if running else 'free'})"


def _check_model(config: Config, folder: Path, benchmark: bool) -> str:
    # Importing the networks' libraries takes a moment, which `serve` and `reload` can spare.
    from dicomnode.admin.check_model import check_model

    return check_model(config.node, folder, benchmark)


def _check_certificate(path: Path) -> str:
    # The standard library has no public way to read a certificate that no peer has presented.
    ends = vars(ssl)["_ssl"]._test_decode_cert(str(path))["notAfter"]
    if ssl.cert_time_to_seconds(ends) < time.time() + 14 * 86400:
        raise _failed(f"{path} is valid only until {ends}. Renew it, and reload.")
    return f"valid until {ends}"


def _check_peer(config: Config, peer: Peer) -> str:
    if peer.port is None:
        socket.getaddrinfo(peer.host, None)
        return "has no port to call; its host's name resolves"
    if problem := sender.echo(config, peer):
        raise _failed(problem)
    if peer.tls:
        return "answers C-ECHO over TLS"
    return "answers C-ECHO"


def _check_readable(folder: Path) -> str:
    next(folder.iterdir(), None)
    return f"{folder} can be read"


def _check_writable(folder: Path) -> str:
    try:
        check_mounted(folder)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _failed(f"{folder} cannot be written: {error.strerror}.") from error
    return f"{folder} can be written"


def _check_notices(config: Config, send: bool) -> str:
    settings = config.notify
    if not (settings.email_to or settings.webhook):
        return "no email or webhook is set, so nobody is told when nothing comes back"
    if not send:
        return "set; --notify sends a test"
    message = notifier.compose_message(config, "test", "`dicomnode check` sent this as a test.")
    for channel in "email", "post":
        why = notifier.try_channel(channel, settings, message)
        if why:
            raise _failed(f"The {channel} failed: {why}")
    return "a test was sent"
