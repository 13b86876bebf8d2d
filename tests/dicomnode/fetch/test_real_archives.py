"""Fetching from Orthanc and from dcmtk's dcmqrscp."""

import csv
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from types import SimpleNamespace

import pytest
from pydicom import dcmread, uid
from typer.testing import CliRunner

from dicomnode import cli
from dicomnode.fetch.patient_list import ListedPatient
from dicomnode.fetch.request import Method
from dicomnode.offline.archive import find_training_cases
from dicomnode.store.fetch_inbox import FetchInbox
from inference.anatomy.names import read_name_map
from inference.errors import Refusal
from tests.rig import archives
from tests.rig.cts import read, save
from tests.rig.fetching import fetch, statuses, uids_in, uids_of
from tests.rig.node import Node, Tps, eventually, free_port
from tests.rig.query_retrieve import approved_case, dcmqrscp, load, orthanc, peer_table
from tests.rig.toy import toy_ct

pytestmark = pytest.mark.xdist_group("fetch")

BIG_BYTES = 500_000


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    """What the archives hold, and the folder of those files."""
    folder = tmp_path_factory.mktemp("held")
    cases = {name: approved_case(name) for name in ("00123", "123", "A*", "AB", "ab1", "../x")}
    cases["Ü1"] = approved_case("Ü1", SpecificCharacterSet="ISO_IR 100")
    cases["padded"] = approved_case("P1 ", StudyDate="20200109")
    for issuer in "H1", "H2":
        cases[issuer] = approved_case("X", IssuerOfPatientID=issuer)
    # At the lowest rate, each of these slices holds a fetch for five seconds.
    cases["BIG"] = approved_case("BIG", EncapsulatedDocument=bytes(BIG_BYTES))
    for case in cases.values():
        save(case, folder / "small")
    save(ct := toy_ct(PatientID="TOY"), folder / "toy")
    stack = read(folder / "toy")[1]
    masks = {"Brainstem": archives.block((3, 7), (8, 14), (24, 29), stack.geometry)}
    path = archives.structure_set(folder / "rs.dcm", stack, masks, ApprovalStatus="APPROVED")
    cases["TOY"] = [*ct, dcmread(path)]
    return SimpleNamespace(folder=folder, cases=cases, masks=masks)


@pytest.fixture(scope="module", params=[orthanc, dcmqrscp], ids=["Orthanc", "dcmqrscp"])
def site(request, held, tool, toy, tmp_path_factory):
    """A node that is not running, its TPS, and an archive that knows only its title and port."""
    tool("Orthanc"), tool("dcmqrscp")
    folder, port = tmp_path_factory.mktemp("site"), free_port()
    with Tps() as tps:
        forward_all = '[[routes]]\nname = "all"\nforward_to = "TPS"\nsend_to = "TPS"'
        node = Node(folder, tps.port, extra=peer_table(port) + forward_all, model=toy)
        with request.param(folder / "archive", port, node.port):
            load(held.folder, port)
            yield SimpleNamespace(node=node, tps=tps, kind=request.param)


@pytest.mark.parametrize("method", [Method.MOVE, Method.GET])
def test_only_the_very_id_is_fetched(site, held, tmp_path, method):
    wanted = ["00123", "A*", "Ü1", "P1", "../x", ListedPatient("X", issuer="H2")]
    outcomes = fetch(site.node, tmp_path, *wanted, "AB1", "*", "A?", "0123", "X", method=method)
    assert statuses(outcomes) == ["fetched"] * 6 + ["not found"] * 4 + ["ambiguous"]
    names = "00123", "A*", "Ü1", "padded", "../x", "H2"
    assert uids_in(tmp_path) == uids_of(*(held.cases[name] for name in names))


def test_a_range_of_dates_needs_no_list(site, held, tmp_path):
    fetch(site.node, tmp_path, since=date(2019, 12, 20), until=date(2020, 1, 9))
    assert uids_in(tmp_path) == uids_of(held.cases["padded"])


def test_the_command_reports_everyone_and_training_reads_its_folder(site, held, tmp_path):
    (tmp_path / "list.csv").write_text("Name;Patient ID\nA;TOY\nB;=1+1\nC;\n")
    words = ["fetch", "--from", "ARCHIVE", "--patients", tmp_path / "list.csv"]
    words += ["--output", tmp_path / "out", "--config", site.node.path]
    result = CliRunner().invoke(cli.app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 1
    assert "line 4" in result.output and "1 fetched, 1 not found" in result.output
    with (tmp_path / "out/fetch-report.csv").open(encoding="utf-8-sig") as file:
        rows = [(row["PatientID"], row["Status"]) for row in csv.DictReader(file)]
    assert rows == [("TOY", "fetched"), ("'=1+1", "not found")]
    assert not [path for path in (tmp_path / "out").rglob("*.*") if path.stat().st_mode & 0o077]

    archive = find_training_cases([tmp_path / "out"])
    (case,) = archive.cases
    volume, contours = case.read(read_name_map(None))
    assert case.patient == "TOY" and not archive.notes
    assert archives.same(contours.masks["Brainstem"], held.masks["Brainstem"], volume.geometry)


def test_beside_a_node_only_the_clinical_scan_is_its_work(site, held, tmp_path):
    """The fetch is slowed, and the very series that it is fetching comes from the scanner too."""
    node, inbox = site.node, FetchInbox(site.node.data_dir)
    clinical = held.cases["TOY"][:-1]
    with node, ThreadPoolExecutor() as thread:
        fetching = thread.submit(fetch, node, tmp_path, "TOY", "123", bytes_per_s=1e5)
        eventually(lambda: len(list(inbox.root.glob("*/*.dcm"))) > 5)
        node.send(clinical)
        assert statuses(fetching.result()) == ["fetched"] * 2
        assert node.reaches(clinical, "delivered")["sender"] == "CT"
        assert len(node.status()["series"]) == 1
        if site.kind is orthanc:
            _kill_and_resume(node, held, tmp_path / "killed")
    assert uids_in(tmp_path) == uids_of(held.cases["TOY"], held.cases["123"])
    results = [one for one in site.tps.stored if one.SOPClassUID != uid.CTImageStorage]
    assert len(results) == 1 and len(site.tps.stored) == len(clinical) + 1


def _kill_and_resume(node, held, folder):
    inbox, output = FetchInbox(node.data_dir), folder / ".out"
    assert statuses(fetch(node, output, "123")) == ["fetched"]
    (folder / "list.csv").write_text("123\nBIG")
    command = [sys.executable, "-m", "dicomnode", "fetch", "--config", node.path]
    command += ["--from", "ARCHIVE", "--patients", folder / "list.csv", "--max-rate", "0.1"]
    with subprocess.Popen([*command, "--output", output]) as process:
        eventually(lambda: _has_big_slice(inbox))
        process.send_signal(signal.SIGKILL)
    assert uids_in(output) == uids_of(held.cases["123"])
    inbox.sweep()
    assert not list(inbox.root.glob("*/"))
    assert [one.new_cases for one in fetch(node, output, "123", "BIG")] == [0, 1]
    assert uids_in(output) == uids_of(held.cases["123"], held.cases["BIG"])
    assert len(node.status()["series"]) == 1


def _has_big_slice(inbox):
    # A structure set may be moved out of the inbox meanwhile.
    with suppress(FileNotFoundError):
        return any(path.stat().st_size > BIG_BYTES for path in inbox.root.glob("*/*.dcm"))


def test_an_archive_that_does_not_know_the_node_is_asked_by_c_get(held, tool, tmp_path):
    tool("dcmqrscp")
    node = Node(tmp_path, free_port(), extra=peer_table(port := free_port()))
    with dcmqrscp(tmp_path / "archive", port, None):
        load(save(held.cases["123"], tmp_path / "held"), port)
        with pytest.raises(Refusal, match=f"0xA801.*destination.*port {node.port}"):
            fetch(node, tmp_path / "out", "123", method=Method.MOVE)
        assert statuses(fetch(node, tmp_path / "out", "123")) == ["fetched"]
