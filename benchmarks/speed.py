"""The whole speed table, with every peer in the same run.

    python -m benchmarks.speed CT_FOLDER RTSTRUCT [--only PART]... [--nnunet RESULTS_FOLDER]

Needs the `finetune`, `dev` and `benchmark` extras, and Debian's dcmtk, orthanc, plastimatch and
chromium. It uses a GPU where it finds one.
"""

import compileall
import tempfile
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from dicomnode.logs import start_logging


class Part(StrEnum):
    """Each is a module with a function `rows`."""

    RECEIVING = "receiving"
    FETCHING = "fetching"
    ANSWERING = "answering"
    RELEASED = "released"
    REPLANNING = "replanning"
    SEGMENTING = "segmenting"
    STRUCTURE_SETS = "structure_sets"
    TEMPLATES = "templates"
    STATUS = "status"
    OFFLINE = "offline"
    WEB = "web"


def main(
    ct: Path,
    rtstruct: Path,
    only: list[Part] | None = None,
    nnunet: Annotated[Path | None, typer.Option(help="Default: an untrained network.")] = None,
) -> None:
    # As pip does when it installs a wheel. A checkout may have no bytecode.
    for package in "dicomnode", "finetune", "inference":
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    start_logging()
    print("| Work | dicomnode | Beside |\n|---|---|---|")
    for part in only or Part:
        options = {"nnunet": nnunet} if part is Part.SEGMENTING else {}
        with tempfile.TemporaryDirectory() as work:
            for row in import_module(f"benchmarks.{part}").rows(
                ct, rtstruct, Path(work), **options
            ):
                print(row, flush=True)


if __name__ == "__main__":
    typer.run(main)
