"""The commands that must answer at once, on a node with 100,000 simulated series on record."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import Row, seconds
from benchmarks.web import SERIES, simulated_series
from dicomnode.store.database import open_database
from dicomnode.store.tables import series
from tests.rig.node import Node, dicomnode, free_port


def rows(ct: Path, rtstruct: Path, work: Path) -> Iterator[Row]:
    with Node(work, free_port()) as node:
        with open_database(node.config.node).begin() as connection:
            connection.execute(series.insert(), list(simulated_series(SERIES)))
        for command in ["status"], ["jobs", "list"]:
            node.command(*command).check_returncode()
            time_s = seconds(lambda command=command: node.command(*command), 9)
            yield Row(f"`{' '.join(command)}` with {SERIES:,} series on record", time_s)
    yield Row("`--help`", seconds(lambda: dicomnode("--help"), 9))
