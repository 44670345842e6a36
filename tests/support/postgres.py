"""A real PostgreSQL server in a folder of its own."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

from tests.support.processes import free_port, until


class Postgres:
    def __init__(self, programs, folder):
        self._programs, self._folder, self.port = programs, folder, free_port()
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        self.url = f"postgresql://hostler:db-secret@127.0.0.1:{self.port}/postgres"
        if self._user:
            shutil.chown(folder, self._user)
        self._run("initdb", "--username=hostler", "--auth=trust", "--no-sync", "--encoding=SQL_ASCII")

    def start(self):
        self._run("pg_ctl", "start", "--log=log", f"--options=-p {self.port} -k '' -c fsync=off")

    def stop(self):
        self._run("pg_ctl", "stop", "--mode=immediate")

    @contextmanager
    def frozen(self):
        first = psutil.Process(int(Path(self._folder, "data/postmaster.pid").read_text().split()[0]))
        first.suspend()
        family = [first, *first.children()]
        try:
            _each(family, psutil.Process.suspend)
            yield
        finally:
            _each(family, psutil.Process.resume)

    @contextmanager
    def pooled(self, pgbouncer):
        """Yields the URL of a PgBouncer that lends a connection for one transaction at a time."""
        port, config = free_port(), Path(self._folder, "pgbouncer.ini")
        config.write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={self.port} user=hostler\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\n"
        )
        with subprocess.Popen([pgbouncer, "--quiet", config], user=self._user) as process:
            try:
                until(
                    lambda: any(
                        each.laddr.port == port
                        for each in psutil.net_connections("tcp")
                        if each.status == "LISTEN"
                    )
                )
                yield self.url.replace(f":{self.port}/", f":{port}/")
            finally:
                process.kill()

    def query(self, statement):
        with psycopg.connect(self.url, client_encoding="utf8") as connection:
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchall()

    def _run(self, program, *arguments):
        command = [self._programs / program, "--pgdata=data", *arguments]
        subprocess.run(command, user=self._user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)


def _each(processes, act):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            act(process)
