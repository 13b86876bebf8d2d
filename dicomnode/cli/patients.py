"""The `sign-off` and `patients` commands."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dicomnode.cli.console import DEFAULT_CONFIG, AsJson, ConfigFile, show_table

app = typer.Typer(
    help="List, export, withdraw and restore sign-offs; forget patients.", no_args_is_help=True
)

Issuer = Annotated[str | None, Option(help="Where several patients have one ID.")]
BirthDate = Annotated[str | None, Option(metavar="YYYYMMDD", help="The same.")]
SignOffNumber = Annotated[int, Argument(min=1, max=2**31 - 1, help="As `patients list` shows it.")]
Sex = Annotated[str | None, Option(metavar="F|M|O", help="The same.")]


def sign_off(
    path: Annotated[Path, Argument(exists=True, help="An RTSTRUCT, or a folder with its CT too.")],
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Sign off a structure set, so that the patient's next scan is contoured like it."""
    from dicomnode.admin import patients
    from dicomnode.config import read_config

    count = patients.sign_off(read_config(config), path)
    typer.echo(f"Took {count} files. `dicomnode patients list` shows what becomes of them.")


@app.command("list")
def list_(
    patient_id: Annotated[str | None, Argument()] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Show each sign-off, and whether its model is live."""
    from dicomnode.admin import patients
    from dicomnode.config import read_config

    show_table(patients.list_sign_offs(read_config(config), patient_id), as_json)


@app.command()
def audit(config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Show every change to a sign-off, and who made it."""
    from dicomnode.admin import patients
    from dicomnode.config import read_config

    show_table(patients.list_audit(read_config(config)), as_json)


@app.command()
def export(
    output: Annotated[Path, Argument(file_okay=False, help="An empty folder.")],
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Copy the signed-off cases to a folder that `dicomnode-finetune train` reads."""
    from dicomnode.admin import patients
    from dicomnode.config import read_config

    typer.echo(f"Wrote {patients.export(read_config(config), output)} cases to {output}")


@app.command()
def roll_back(
    patient_id: str,
    config: ConfigFile = DEFAULT_CONFIG,
    issuer: Issuer = None,
    birth_date: BirthDate = None,
    sex: Sex = None,
) -> None:
    """Withdraw the last sign-off of a patient's latest scan. The one before it serves again."""
    from dicomnode.admin import patients
    from dicomnode.admin.operator import current_user
    from dicomnode.admin.patient_selector import PatientSelector
    from dicomnode.config import read_config

    patient = PatientSelector(patient_id, issuer, birth_date, sex)
    typer.echo(
        f"Withdrew sign-off {patients.roll_back(read_config(config), patient, current_user())}."
    )


@app.command()
def withdraw(sign_off: SignOffNumber, config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Withdraw one sign-off, of any scan."""
    from dicomnode.admin import patients
    from dicomnode.admin.operator import current_user
    from dicomnode.config import read_config

    patients.withdraw(read_config(config), sign_off, current_user())
    typer.echo(f"Withdrew sign-off {sign_off}.")


@app.command()
def restore(sign_off: SignOffNumber, config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Restore a sign-off that was withdrawn or rolled back."""
    from dicomnode.admin import patients
    from dicomnode.admin.operator import current_user
    from dicomnode.config import read_config

    patients.restore(read_config(config), sign_off, current_user())
    typer.echo(f"Restored sign-off {sign_off}.")


@app.command()
def forget(
    patient_id: str,
    config: ConfigFile = DEFAULT_CONFIG,
    issuer: Issuer = None,
    birth_date: BirthDate = None,
    sex: Sex = None,
    everyone: Annotated[bool, Option("--all", help="Every patient who has this ID.")] = False,
    yes: Annotated[bool, Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Delete a patient's scans, results and models from the node, and from its studies."""
    from dicomnode.admin.forget import forget
    from dicomnode.admin.patient_selector import PatientSelector
    from dicomnode.config import read_config

    settings = read_config(config)
    if not yes:
        typer.confirm(f"Delete all that the node holds of {patient_id}, for good?", abort=True)
    patient = PatientSelector(patient_id, issuer, birth_date, sex)
    forgotten = forget(settings, patient, everyone=everyone)
    typer.echo(f"Deleted {forgotten.deleted} series.")
    if forgotten.left:
        typer.echo(f"{forgotten.left} other series under this ID are kept.")
    typer.echo(
        "Backups still hold the patient: run `dicomnode backup` on each backup folder again, and "
        "delete older copies. Out folders and exports are not touched."
    )
