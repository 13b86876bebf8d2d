"""The web page in Chromium, over a real CT and 100,000 simulated series."""

import http.client
import multiprocessing
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

from playwright.sync_api import Page, sync_playwright

from benchmarks.timing import Row, seconds
from dicomnode.config import Config, read_config
from dicomnode.dicom.folder import files_below
from dicomnode.dicom.patient import Patient
from dicomnode.store import database, tables
from dicomnode.store.columns import OrganSummary
from dicomnode.store.queue import prepare_database
from dicomnode.store.search import search_text
from dicomnode.store.spool import Spool
from dicomnode.web import server
from dicomnode.web.users import Users
from inference.model.author import Author

SERIES = 100_000
_PASSWORD = "only for the benchmark"
_CONFIG = """
node.data_dir = "data"
web.port = {port}
peers = [{{ae_title = "TPS", host = "127.0.0.1", port = 104}}]
"""
# From a turn of the wheel to the frame in which the next slice is drawn.
_SCROLL = """pane => new Promise(done => {
    const before = pane.dataset.index, start = performance.now();
    new MutationObserver(() => pane.dataset.index != before && done(performance.now() - start))
        .observe(pane, {attributes: true});
    pane.querySelector("canvas").dispatchEvent(new WheelEvent("wheel", {deltaY: 100}));
})"""


def rows(ct: Path, rtstruct: Path, work: Path) -> Iterator[Row]:
    if not (chromium := shutil.which("chromium")):
        yield Row("The web page", None, note="Chromium is not installed")
        return
    with _serving(_prepare(ct, rtstruct, work / "web")) as address, sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(base_url=address)
        page.goto("/login")
        page.fill("[name=name]", "bench")
        page.fill("[name=password]", _PASSWORD)
        page.click("button")
        yield from _lists(page)
        yield from _viewer(page)


def _lists(page: Page) -> Iterator[Row]:
    def search() -> None:
        page.fill("[name=words]", "simulated-17 nobody")
        with page.expect_navigation():
            page.keyboard.press("Enter")

    oldest_at = time.time() - 600 * (SERIES - 60)
    oldest_s = seconds(lambda: page.goto(f"/?state=delivered&before=60&at={oldest_at}"))
    note = f"the oldest page takes {oldest_s * 1000:.0f} ms"
    yield Row(
        f"Web: load the list of {SERIES:,} series", seconds(lambda: page.goto("/")), note=note
    )
    yield Row("Web: search them all", seconds(search))


def _viewer(page: Page) -> Iterator[Row]:
    def open_series() -> None:
        page.goto("/series/1")
        page.locator(".pane[data-index]").nth(2).wait_for()

    yield Row("Web: open a CT and its contours, the first time", seconds(open_series, 1))
    for plane in "axial", "coronal", "sagittal":
        times_ms = [page.locator(f".pane.{plane}").evaluate(_SCROLL) for _ in range(30)]
        note = f"the slowest of 30 takes {max(times_ms):.0f} ms"
        yield Row(
            f"Web: from the wheel to the next {plane} slice", median(times_ms) / 1000, note=note
        )


def _prepare(ct: Path, rtstruct: Path, folder: Path) -> Config:
    """Series 1 is the real one."""
    (folder / "data").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        (folder / "node.toml").write_text(_CONFIG.format(port=probe.getsockname()[1]))
    config = read_config(folder / "node.toml")
    Users(config.node.data_dir).save("bench", _PASSWORD, None)
    spool = Spool(config.node.data_dir)
    spool.prepare()
    spool.open_series(1)
    for number, path in enumerate(files_below(ct)):
        shutil.copy(path, spool.folder(1) / f"{number}.dcm")
    spool.add_result("1.2", rtstruct.read_bytes())
    prepare_database(engine := database.open_database(config.node))
    result = {"series_id": 1, "destination": "TPS", "uid": "1.2", "state": "delivered"}
    with engine.begin() as connection:
        connection.execute(tables.series.insert(), list(simulated_series(SERIES)))
        connection.execute(tables.results.insert(), result | {"fingerprint": "", "label": "Auto"})
    engine.dispose()
    return config


def simulated_series(count: int) -> Iterator[dict[str, object]]:
    """Rows as large as those of delivered CTs."""
    drawn = OrganSummary(Author("starter 0123456789abcdef"), 25.0)
    organs = {f"Organ_{number}": drawn for number in range(30)}
    description = "Head and neck 3 mm"
    for number in range(count):
        patient = Patient(f"S{number}", "", f"Simulated-{number}^Person", "", "")
        yield {
            "uid": f"2.25.{number:039}",
            "modality": "CT",
            "description": description,
            "patient_id": patient.id,
            "patient": patient,
            "search_text": search_text(patient.id, patient.name, description),
            "sender": "TPS",
            "received_at": time.time() - 600 * (count - number),
            "instances": 130,
            "state": "delivered",
            "organs": organs,
        }


@contextmanager
def _serving(config: Config) -> Iterator[str]:
    port = config.web.port if config.web else 0
    process = multiprocessing.get_context("spawn").Process(target=server.run, args=[config])
    process.start()
    try:
        while process.is_alive():
            with suppress(ConnectionError):
                http.client.HTTPConnection("127.0.0.1", port).connect()
                break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.join()
