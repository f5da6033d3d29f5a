"""A throwaway PostgreSQL on loopback. On SQLite, a busy Airflow's API server locks itself out."""

import os
import secrets
import signal
import subprocess
from contextlib import contextmanager

from sandbox.layout import LOOPBACK
from sandbox.system import free_ports, run, wait_until
from tests.support.programs import from_conda


@contextmanager
def postgres(folder):
    """Yields the SQLAlchemy URL of an empty database."""
    programs, (port,), password = from_conda("postgresql=16"), free_ports(1), secrets.token_hex(16)
    data, password_file = folder / "data", folder / "password"
    folder.mkdir(mode=0o700)
    password_file.write_text(password)
    # PostgreSQL refuses to run as root, so root gets another name.
    unprivileged = ["unshare", "--user", "--map-user=65534"] if os.geteuid() == 0 else []
    login = ("--username=airflow", f"--pwfile={password_file}", "--auth=scram-sha-256")
    run(*unprivileged, programs / "initdb", *login, "--encoding=UTF8", "--no-locale", "--no-sync", data)
    address = ("-h", LOOPBACK, "-p", str(port))
    command = [*unprivileged, programs / "postgres", "-D", data, *address, "-k", "", "-F"]
    with (folder / "log").open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            probe = [programs / "pg_isready", "--quiet", *address]
            wait_until(lambda: subprocess.call(probe) == 0, f"PostgreSQL, whose log is in {folder}")
            yield f"postgresql+psycopg2://airflow:{password}@{LOOPBACK}:{port}/postgres"
        finally:
            server.send_signal(signal.SIGINT)
