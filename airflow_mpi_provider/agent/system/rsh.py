"""``rsh FOLDER HOST COMMAND``: has the lead run a command on a worker, with this process's three streams."""

import array
import os
import socket

from .. import frames


def main(folder: str, host: str, command: str) -> int:
    request = frames.encode({"kind": "run", "host": host}, os.fsencode(command))
    lead = socket.socket(socket.AF_UNIX)
    try:
        lead.connect(f"{folder}/rsh.socket")
    except OSError:
        os.write(2, b"airflow-mpi: only the job's lead can start commands in its other pods\n")
        return 255
    lead.sendmsg([request[:1]], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", (0, 1, 2)))])
    lead.sendall(request[1:])
    os.dup2(lead.fileno(), 0)
    # There is one of us for each worker, and a shell waits in a tenth of the memory.
    return os.execv("/bin/sh", ["sh", "-c", 'read -r code; exit "${code:-255}"'])
