"""A PostgreSQL server of the test's own, on loopback."""

import os
import shutil
import subprocess
import tempfile

from tests.rig.node import HOST, free_port


class PostgreSql:
    def __init__(self, programs):
        self._programs, self._port = programs, free_port()
        self._folder = tempfile.mkdtemp(prefix="postgresql-")
        self.url = f"postgresql://node:pass%25word@{HOST}:{self._port}/postgres"
        # It refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self._folder, self._user)

    def __enter__(self):
        with tempfile.NamedTemporaryFile("w", buffering=1) as password:
            print("pass%word", file=password)
            os.fchmod(password.fileno(), 0o644)
            self._run(
                "initdb", "-N", "-U", "node", "-A", "scram-sha-256", "--pwfile", password.name
            )
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-h {HOST} -p {self._port} -k ''"
        self._run("pg_ctl", "start", "-o", options, "-l", f"{self._folder}/log")

    def crash(self):
        self._run("pg_ctl", "stop", "-m", "immediate")

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", self._folder, *arguments]
        subprocess.run(command, user=self._user, cwd="/", check=True, stdout=subprocess.DEVNULL)
