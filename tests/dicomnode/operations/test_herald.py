import ssl

import pytest
import trustme
from aiosmtpd.smtp import AuthResult

from dicomnode.config.sections import Notify
from dicomnode.operations.herald import email, failure_of
from tests.rig.listeners import Mailbox
from tests.rig.node import HOST

MESSAGE = {"subject": "NODE: series 1 held", "text": "Zoë's scan"}


@pytest.mark.filterwarnings("ignore:Session.login_data", "ignore:Requiring AUTH")
@pytest.mark.parametrize("security", ["starttls", "tls"])
def test_mail_and_password_go_only_to_a_server_that_is_trusted(tmp_path, monkeypatch, security):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(HOST).configure_cert(context)
    logins = []

    def authenticator(*arguments):
        logins.append(tuple(arguments[-1]))
        return AuthResult(success=True)

    options = {"tls_context" if security == "starttls" else "ssl_context": context}
    with Mailbox(authenticator=authenticator, auth_require_tls=False, **options) as mailbox:
        server = {"smtp_host": HOST, "smtp_port": mailbox.port, "smtp_security": security}
        settings = Notify(email_to="a@example.org", smtp_user="u", smtp_password="p", **server)
        assert "CERTIFICATE_VERIFY_FAILED" in failure_of(email, settings, MESSAGE)
        assert not logins
        authority.cert_pem.write_to_path(tmp_path / "authority.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        assert failure_of(email, settings, MESSAGE) is None
    assert logins == [(b"u", b"p")]
    assert [mail.get_content().strip() for mail in mailbox.mails] == [MESSAGE["text"]]
