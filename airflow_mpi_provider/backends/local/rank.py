"""``rank.py RANKS.json``: runs one rank with its role's environment, and says so if it fails.

mpirun starts this with an isolated interpreter, so it imports nothing but the standard library.
"""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path


def main(path: str) -> int:
    job = json.loads(Path(path).read_text())
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
    role = next((role for role in job["roles"] if rank < role["below"]), job["roles"][-1])
    env = {name: value for name, value in (os.environ | role["env"]).items() if value is not None}
    who = f"{rank} {os.uname().nodename}"
    # These come to the whole process group, and are meant for the program.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    try:
        # Hydra hands a rank its connection as an open descriptor.
        code = subprocess.call(role["argv"], env=env, close_fds=False)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        print(f"{role['argv'][0]}: {'command not found' if missing else error.strerror}", file=sys.stderr)
        code = 127 if missing else 126
    if code:
        os.write(2, f"{job['control']}rank-exit {who} {code if code > 0 else 128 - code}\n".encode())
        if "PMI_FD" in os.environ:
            # Hydra lets the others wait for ever for a rank that failed before it introduced itself.
            with contextlib.suppress(OSError):
                os.write(int(os.environ["PMI_FD"]), b"cmd=init pmi_version=1 pmi_subversion=1\n")
    if code < 0:
        # Die of the same signal as the program, so that mpirun reports it.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
