"""A real PostgreSQL server in a folder of its own."""

import os
import shutil
import subprocess

import psycopg

from tests.support.processes import free_port


class Postgres:
    def __init__(self, programs, folder):
        self._programs, self._folder, self._port = programs, folder, free_port()
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        self.url = f"postgresql://hostler:db-secret@127.0.0.1:{self._port}/postgres"
        if self._user:
            shutil.chown(folder, self._user)
        self._run("initdb", "--username=hostler", "--auth=trust", "--no-sync", "--encoding=SQL_ASCII")

    def start(self):
        self._run("pg_ctl", "start", "--log=log", f"--options=-p {self._port} -k '' -c fsync=off")

    def stop(self):
        self._run("pg_ctl", "stop", "--mode=immediate")

    def query(self, statement):
        with psycopg.connect(self.url, client_encoding="utf8") as connection:
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchall()

    def _run(self, program, *arguments):
        command = [self._programs / program, "--pgdata=data", *arguments]
        subprocess.run(command, user=self._user, cwd=self._folder, check=True)
