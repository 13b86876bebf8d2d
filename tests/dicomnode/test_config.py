import re
import tomllib
from pathlib import Path

import pytest

from dicomnode.config import Adaptation, HotFolder, Node, Peer, read_config
from inference.refusal import Refusal

EXAMPLE = Path(__file__).parents[2] / "etc/dicomnode.toml"
CONFIG = """
[node]
ae_title = "DICOMNODE"
data_dir = "data"
sign_off_ae_title = "SIGNOFF"

[[peers]]
ae_title = "TPS"
host = "127.0.0.1"
port = 11113
may_sign_off = true

[[peers]]
ae_title = "CTSIM"
host = "127.0.0.1"
send_to = ["TPS"]
"""


def read(tmp_path, text, **options):
    (tmp_path / "node.toml").write_text(text, **options)
    return read_config(tmp_path / "node.toml")


def test_results_go_to_send_to_or_else_back(tmp_path):
    config = read(tmp_path, CONFIG)
    assert [peer.destinations for peer in config.peers] == [("TPS",), ("TPS",)]
    assert config.node.data_dir == tmp_path / "data"


def test_a_file_saved_by_notepad_reads_the_same(tmp_path):
    assert read(tmp_path, CONFIG, encoding="utf-8-sig", newline="\r\n") == read(tmp_path, CONFIG)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('send_to = ["TPS"]', "", "CTSIM would go nowhere"),
        ('["TPS"]', '["PACS"]', "sends to PACS, which is no peer with a port"),
        ("CTSIM", "TPS", "listed twice"),
        ("port = 11113", "prot = 11113", "peers[1].prot: unknown key"),
        ("11113", "111130", "peers[1].port"),
        ('"DICOMNODE"', '"SEVENTEEN_LETTERS"', "1 to 16"),
        ('"data"', "data", "line 4"),
        ('data_dir = "data"', "", "node.data_dir"),
    ],
)
def test_a_fault_is_named(tmp_path, old, new, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        read(tmp_path, CONFIG.replace(old, new))


def test_the_example_shows_every_key_with_its_true_default():
    uncommented = re.sub(r"^#(?=\w+ = |\[)", "", EXAMPLE.read_text(), flags=re.MULTILINE)
    keys = tomllib.loads(uncommented)
    assert keys["node"].keys() == Node.model_fields.keys()
    assert {key for peer in keys["peers"] for key in peer} == Peer.model_fields.keys()
    assert keys["hot_folders"][0].keys() == HotFolder.model_fields.keys()
    assert keys["adaptation"] == Adaptation().model_dump() | {"names": "names.toml"}
    node = read_config(EXAMPLE).node
    for key in "device", "quiet_s", "quiet_after_abort_s", "network_timeout_s", "job_timeout_s":
        assert getattr(node, key) == keys["node"][key]
