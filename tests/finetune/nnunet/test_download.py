import random

import pytest

from finetune.nnunet import download
from finetune.nnunet.catalogue import MODELS
from inference.errors import Refusal
from tests.finetune.nnunet.releases import archive_of

WEIGHTS = random.Random(0).randbytes(50_000)


def files_of(model, weights=WEIGHTS):
    folder = f"{model.dataset}/trainer__plans__3d_fullres"
    fold = f"{folder}/fold_{model.publisher.fold}"
    return {
        f"{folder}/plans.json": b"{}",
        f"{folder}/dataset.json": b"{}",
        f"{fold}/checkpoint_final.pth": weights,
        f"{fold}/checkpoint_best.pth": b"unused",
        f"{fold}/._checkpoint_final.pth": b"of macOS",
        f"__MACOSX/{folder}/plans.json": b"of macOS",
    }


def fetch(model, releases, folder):
    archive = download.fetch(model, releases.url, folder, lambda _: None)
    unpacked = download.unpack(model, archive, folder / "unpacked")
    return {path.name: path.read_bytes() for path in unpacked.parent.rglob("*.*")}


@pytest.fixture
def model(releases):
    return releases.publish(MODELS["cads-cord"], files_of(MODELS["cads-cord"]))


def test_a_broken_connection_is_resumed_and_only_what_is_needed_is_unpacked(
    model, releases, tmp_path
):
    releases.cuts = [10_000, 25_000]
    files = fetch(model, releases, tmp_path)
    assert releases.starts == [0, 10_000, 35_000]
    assert files == {"plans.json": b"{}", "dataset.json": b"{}", "checkpoint_final.pth": WEIGHTS}


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_a_second_run_completes_a_download_that_stalled(model, releases, tmp_path, knows_ranges):
    releases.cuts = [10_000, 0]
    with pytest.raises(Refusal, match="Repeat the command to resume"):
        fetch(model, releases, tmp_path)
    releases.knows_ranges = knows_ranges
    assert fetch(model, releases, tmp_path)["checkpoint_final.pth"] == WEIGHTS
    assert releases.starts == [0, 10_000, 10_000]


@pytest.mark.parametrize(("suffix", "requests"), [(".part", 1), (".zip", 0)])
def test_a_whole_file_is_not_fetched_again(model, releases, tmp_path, suffix, requests):
    (content,) = releases.files.values()
    (tmp_path / f"{model.dataset}{suffix}").write_bytes(content)
    assert fetch(model, releases, tmp_path)["checkpoint_final.pth"] == WEIGHTS
    assert releases.starts == [len(content)] * requests


def test_a_missing_archive_is_refused_with_its_address(releases, tmp_path):
    with pytest.raises(Refusal, match=r"Dataset559_Saros259\.zip could not be fetched.*404"):
        fetch(MODELS["cads-cord"], releases, tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("cads-cord", "other weights", r"SHA-256 of Dataset559_Saros259\.zip"),
        ("totalseg-brain", "other weights", r"SHA-256 of checkpoint_final\.pth"),
        ("totalseg-muscles", "a flipped byte", "Bad CRC"),
        ("totalseg-muscles", "a proxy's page", "it has 13 bytes"),
    ],
)
def test_another_file_than_the_published_one_is_refused_and_deleted(
    releases, tmp_path, name, change, reason
):
    model = releases.publish(MODELS[name], files_of(MODELS[name]))
    ((path, content),) = releases.files.items()
    releases.files[path] = {
        "other weights": archive_of(files_of(model, WEIGHTS[::-1])),
        "a flipped byte": content[:9000] + bytes([content[9000] ^ 1]) + content[9001:],
        "a proxy's page": b"Please log in",
    }[change]
    with pytest.raises(Refusal, match=reason):
        fetch(model, releases, tmp_path)
    assert not list(tmp_path.glob("Dataset*"))
