"""What the two commands share."""

import sys

import typer

from inference.refusal import Refusal

EXIT_REFUSED = 2


def new_app(summary: str) -> typer.Typer:
    # Pretty tracebacks print local variables, which hold patient data.
    return typer.Typer(
        help=summary, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )


def run(app: typer.Typer) -> None:
    """Faults that the user can mend end in a sentence, not a traceback."""
    try:
        app()
    except (Refusal, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(EXIT_REFUSED)
