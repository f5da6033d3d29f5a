"""``rank.py RANKS.json``: runs one rank with its role's environment, and says so if it fails.

mpirun starts this with an isolated interpreter, so it imports only the standard library and the agent.
"""

import contextlib
import importlib
import json
import os
import resource
import signal
import sys
from pathlib import Path


def main(path: str) -> int:
    sys.path.append(str(Path(__file__).parents[1]))
    relay = importlib.import_module("agent.rank")
    job = json.loads(Path(path).read_text())
    under_mpirun = job["rank"] is None
    rank = (
        int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]) if under_mpirun else job["rank"]
    )
    role = next((role for role in job["roles"] if rank < role["below"]), job["roles"][-1])
    env = {name: value for name, value in (os.environ | role["env"]).items() if value is not None}
    if job["raw"]:
        os.execvpe(role["argv"][0], role["argv"], env)
    code: int = relay.run(str(rank), role["argv"], env, relay.Printer(str(rank), under_mpirun))
    if code and "PMI_FD" in os.environ:
        # Hydra lets the others wait for ever for a rank that failed before it introduced itself.
        with contextlib.suppress(OSError):
            os.write(int(os.environ["PMI_FD"]), b"cmd=init pmi_version=1 pmi_subversion=1\n")
    if 128 < code < 144:
        # Die of the same signal as the program, so that mpirun reports it.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if code - 128 != signal.SIGKILL:
            signal.signal(code - 128, signal.SIG_DFL)
        os.kill(os.getpid(), code - 128)
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
