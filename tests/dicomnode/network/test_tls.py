"""TLS in both directions, and a real Orthanc as sender and destination with it and without."""

import json
import socket
import ssl
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

import pytest
import trustme

from dicomnode.network.sender import echo
from tests.rig.cts import save
from tests.rig.node import HOST, Node, Tps, eventually, free_port
from tests.rig.toy import toy_ct

pytestmark = pytest.mark.xdist_group("tls")

AUTHORITY, STRANGER = trustme.CA(), trustme.CA()
TLS_PORT, ORTHANC_PORTS = free_port(), {"PLAIN": free_port(), "SECURE": free_port()}
EXTRA = f"""
tls = true

[[peers]]
ae_title = "PLAIN"
host = "{HOST}"
port = {ORTHANC_PORTS["PLAIN"]}

[[peers]]
ae_title = "SECURE"
host = "{HOST}"
port = {ORTHANC_PORTS["SECURE"]}
tls = true

[[peers]]
ae_title = "RELAYED"
host = "{HOST}"
send_to = ["PLAIN", "SECURE"]

[[routes]]
name = "relay"
calling = "RELAYED"
forward_to = ["PLAIN", "SECURE"]

[tls]
port = {TLS_PORT}
certificate = "own.pem"
key = "own.key"
trusted = "authority.pem"
"""


def context(protocol, issuer=AUTHORITY, name=HOST):
    made = ssl.SSLContext(protocol)
    made.verify_mode = ssl.CERT_REQUIRED
    AUTHORITY.configure_trust(made)
    if issuer:
        issuer.issue_cert(name).configure_cert(made)
    return made


def write_identity(folder):
    identity = AUTHORITY.issue_cert(HOST)
    identity.cert_chain_pems[0].write_to_path(folder / "own.pem")
    identity.private_key_pem.write_to_path(folder / "own.key")
    AUTHORITY.cert_pem.write_to_path(folder / "authority.pem")


@pytest.fixture(scope="module")
def tps():
    return Tps(tls=context(ssl.PROTOCOL_TLS_SERVER))


@pytest.fixture(scope="module")
def node(tps, toy, tmp_path_factory):
    write_identity(folder := tmp_path_factory.mktemp("tls"))
    with Node(folder, tps.port, extra=EXTRA, model=toy) as running:
        yield running
    assert "crashed" not in running.log()


def call(node, ct, **identity):
    secured = context(ssl.PROTOCOL_TLS_CLIENT, **identity), HOST
    return node.associate(ct, "TPS", port=TLS_PORT, tls_args=secured)


def test_a_series_goes_there_and_back_past_a_connection_that_never_shakes_hands(node, tps):
    with tps, socket.create_connection((HOST, TLS_PORT)):
        association = call(node, ct := toy_ct())
        assert all(association.send_c_store(one).Status == 0 for one in ct)
        association.release()
        node.reaches(ct, "delivered")
    assert len(tps.results_for(ct)) == 1


def test_a_caller_needs_a_trusted_certificate_that_names_its_host(node):
    ct = toy_ct()
    assert node.associate(ct, "TPS").is_rejected
    assert call(node, ct, name="other.example.org").is_rejected
    assert not call(node, ct, issuer=None).is_established
    assert not call(node, ct, issuer=STRANGER).is_established
    for why in "only with TLS", "does not name", "CERTIFICATE_VERIFY_FAILED":
        node.until(lambda why=why: why in node.log())


@pytest.mark.parametrize(
    ("identity", "why"), [({"issuer": STRANGER}, "issuer"), ({"name": "other.org"}, "mismatch")]
)
def test_nothing_is_sent_to_a_destination_with_the_wrong_certificate(node, tps, identity, why):
    impostor = Tps(tls=context(ssl.PROTOCOL_TLS_SERVER, **identity))
    impostor.port = tps.port
    with impostor:
        assert why in echo(node.config, node.config.peer("TPS"))


@contextmanager
def orthanc(program, folder, title, node):
    """Yields a function that calls its REST interface."""
    (folder := folder / title).mkdir()
    write_identity(folder)
    secure, port = title == "SECURE", free_port()
    modality = {"AET": "DICOMNODE", "Host": HOST, "Port": TLS_PORT if secure else node.port}
    keys = {
        "HttpPort": port,
        "DicomAet": title,
        "DicomPort": ORTHANC_PORTS[title],
        "DicomModalities": {"node": modality | {"UseDicomTls": secure}},
        "DicomTlsEnabled": secure,
        "DicomTlsCertificate": str(folder / "own.pem"),
        "DicomTlsPrivateKey": str(folder / "own.key"),
        "DicomTlsTrustedCertificates": str(folder / "authority.pem"),
    }
    (folder / "orthanc.json").write_text(json.dumps(keys))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def rest(path, body=None):
        body = json.dumps(body).encode() if isinstance(body, dict | list) else body
        with opener.open(f"http://{HOST}:{port}/{path}", body) as response:
            return json.load(response)

    def is_up():
        with suppress(OSError):
            return rest("system")

    with subprocess.Popen([program, "orthanc.json"], cwd=folder) as process:
        try:
            eventually(is_up)
            yield rest
        finally:
            process.kill()


def test_orthanc_sends_and_receives_with_tls_and_without(node, tool, tmp_path):
    def modalities(rest, ct):
        query = {"Level": "Instance", "Query": {"StudyInstanceUID": ct[0].StudyInstanceUID}}
        found = rest("tools/find", query)
        return sorted(rest(f"instances/{one}/simplified-tags")["Modality"] for one in found)

    with (
        orthanc(tool("Orthanc"), tmp_path, "PLAIN", node) as plain,
        orthanc(tool("Orthanc"), tmp_path, "SECURE", node) as secure,
    ):
        node.send(relayed := toy_ct(), "RELAYED")
        for title, rest in ("PLAIN", plain), ("SECURE", secure):
            assert echo(node.config, node.config.peer(title)) is None
            files = save(ct := toy_ct(), tmp_path / title / "ct").iterdir()
            stored = [rest("instances", file.read_bytes())["ID"] for file in files]
            assert rest("modalities/node/store", stored)["FailedInstancesCount"] == 0
            for series in ct, relayed:
                node.reaches(series, "delivered")
                assert modalities(rest, series) == ["CT"] * len(series) + ["RTSTRUCT"]
