"""The sandbox's only foothold on the host: it starts the supervisor and relays the API to loopback.

Run as ``python -m sandbox.keeper PORT``. It and the supervisor end together.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

from sandbox.layout import API_SOCKET, CHECKOUT, LOOPBACK, RUN
from sandbox.namespaces import KINDS
from sandbox.relay import relay

# A program has root's powers in a user namespace only if it starts after the ids are mapped,
# so a shell reports that the namespace exists and waits for that.
_AWAIT_ID_MAPS = 'echo; read -r _; exec "$@" >&2'


def main(port: int) -> int:
    """Run the supervisor in new namespaces until it ends."""
    os.chdir(RUN)
    relay(socket.create_server((LOOPBACK, port), backlog=1024), _connect)
    command = [
        *("unshare", "--user", "sh", "-c", _AWAIT_ID_MAPS, "sh"),
        *("unshare", *KINDS, "--fork", "--kill-child"),
        *(sys.executable, "-m", "sandbox.supervisor", str(port)),
    ]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=CHECKOUT, stdin=pipe, stdout=pipe, bufsize=0) as child:
        assert child.stdin
        assert child.stdout
        child.stdout.readline()
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{child.pid}/{name}").write_text("0 0 65536")
        child.stdin.write(b"\n")
        return child.wait()


def _connect() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(API_SOCKET)
    return connection


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
