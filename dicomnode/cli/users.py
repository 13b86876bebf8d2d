"""The `users` commands."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dicomnode.cli.console import DEFAULT_CONFIG, AsJson, ConfigFile, show_table
from inference.errors import Code, Refusal

if TYPE_CHECKING:
    from dicomnode.web.users import Users

app = typer.Typer(help="Say who may log in to the web page.", no_args_is_help=True)


@app.command()
def add(
    name: str,
    config: ConfigFile = DEFAULT_CONFIG,
    observer: Annotated[
        str | None,
        typer.Option(metavar="ROLE", help="Can only take blinded studies; say, as oncologist."),
    ] = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Sees every patient, and can change nothing.")
    ] = False,
) -> None:
    """Add a user. The password is asked for, or read from standard input."""
    from dicomnode.qa.blinded_review.study import find_studies
    from dicomnode.web.users import check_password

    if read_only and observer is not None:
        raise Refusal(Code.INVALID_INPUT, "Give either --observer or --read-only.")
    role = None
    if observer is not None:
        role = " ".join(observer.lower().split())
        if not (0 < len(role) <= 64 and role.isprintable()):
            raise Refusal(Code.INVALID_INPUT, "Give --observer a role of up to 64 characters.")
    users = _open_users(config)
    users.check_free(name)
    typed = _read_password()
    check_password(typed)
    # Studies know an observer by name, and this may be another person than had it before.
    for study in find_studies(users.data_dir):
        former = study.set_aside(name)
        if former:
            typer.echo(f"Study {study.name} keeps an earlier {name}'s answers as {former!r}.")
    users.save(name, typed, role, read_only=read_only)
    rights = "can only take studies" if role else "sees every patient"
    if read_only:
        rights += ", and can change nothing"
    typer.echo(f"Added {name}, who {rights}.")


@app.command()
def password(name: str, config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Set a user's password, which ends that user's sessions."""
    users = _open_users(config)
    user = users.named(name)
    users.save(name, _read_password(), user.observer_role, read_only=user.read_only)


@app.command()
def remove(name: str, config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Remove a user, who is logged out at once."""
    _open_users(config).remove(name)


@app.command("list")
def list_(config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Show the users."""
    rows = [
        {
            "name": user.name,
            "kind": user.kind,
            "role": user.observer_role,
        }
        for user in _open_users(config).all()
    ]
    show_table(rows, as_json)


def _open_users(config: Path) -> "Users":
    from dicomnode.config import read_config
    from dicomnode.store.process_lock import check_user
    from dicomnode.web.users import Users

    check_user(node := read_config(config).node)
    os.umask(0o077)
    return Users(node.data_dir)


def _read_password() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("Password", hide_input=True, confirmation_prompt=True))
    return sys.stdin.readline().rstrip("\r\n")
