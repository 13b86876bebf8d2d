"""A local server of archives, which can break its connections."""

import hashlib
import io
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer


def archive_of(files: dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, member in files.items():
            archive.writestr(name, member)
    return content.getvalue()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        # As GitHub does, it sends the client on to the file.
        if not self.path.startswith("/assets"):
            return self.answer(302, b"", Location=f"/assets{self.path}")
        content = server.files.get(self.path.removeprefix("/assets"))
        if content is None:
            return self.answer(404, b"")
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        server.starts.append(start)
        if not server.knows_ranges:
            return self.answer(200, content, server.cuts)
        if start >= len(content):
            return self.answer(416, b"")
        return self.answer(206, content[start:], server.cuts)

    def answer(self, status, body, cuts=(), **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: cuts.pop(0)] if cuts else body)

    def log_message(self, *_):
        pass


class Releases(HTTPServer):
    """`cuts` says after how many bytes the next answers break off, `starts` what was asked for."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.cuts, self.starts, self.knows_ranges = {}, [], [], True
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, model, files):
        """Serve `files` as a model's archive, and return the model with their size and hashes."""
        content = self.files[model.url("/")] = archive_of(files)
        (checkpoint,) = (
            one for name, one in files.items() if name.endswith("/checkpoint_final.pth")
        )
        return replace(
            model,
            archive_bytes=len(content),
            archive_sha256=model.archive_sha256 and hashlib.sha256(content).hexdigest(),
            checkpoint_sha256=model.checkpoint_sha256 and hashlib.sha256(checkpoint).hexdigest(),
        )
