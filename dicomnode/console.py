"""What the two commands share."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from inference.refusal import Refusal

EXIT_REFUSED = 2
DEFAULT_CONFIG = Path("/etc/dicomnode/dicomnode.toml")

ConfigFile = Annotated[
    Path, typer.Option("--config", envvar="DICOMNODE_CONFIG", help="The TOML file.")
]
AsJson = Annotated[bool, typer.Option("--json", help="For programs.")]


def new_app(summary: str) -> typer.Typer:
    # Pretty tracebacks print local variables, which hold patient data.
    return typer.Typer(
        help=summary, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )


def printable(text: str) -> str:
    """Peers wrote some of what is shown, and a terminal would obey escape codes in it."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def run(app: typer.Typer) -> None:
    """Faults that the user can mend end in a sentence, not a traceback."""
    try:
        app()
    except (Refusal, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(EXIT_REFUSED)
