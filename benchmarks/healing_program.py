"""A program that saves a checkpoint at each step, under MPI or PyTorch, and notes when each step ended.

A file ``crash`` or ``hang`` makes rank 1 do that, once. Its steps are pauses, so that no way lacks a core.
"""

import os
import time
from datetime import timedelta
from pathlib import Path

FOLDER, STARTED = Path("/shared"), time.time()
RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["RANK"])


def mark(what: str) -> None:
    with (FOLDER / "marks").open("a") as file:
        file.write(f"{what} {time.time()} {STARTED}\n")


mark("start")
if "OMPI_COMM_WORLD_RANK" in os.environ:
    from mpi4py import MPI

    def synchronise() -> None:
        request = MPI.COMM_WORLD.Ibarrier()
        while not request.Test():
            time.sleep(0.01)
else:
    from torch import distributed

    distributed.init_process_group("gloo")
    # A peer notices a hang only by this timeout, which is as short as our stall limit.
    group = distributed.new_group(timeout=timedelta(seconds=int(os.environ.get("TIMEOUT", "1800"))))

    def synchronise() -> None:
        distributed.barrier(group)


while True:
    time.sleep(0.2)
    for fault in ("crash", "hang") if RANK == 1 else ():
        if (FOLDER / fault).exists():
            (FOLDER / fault).unlink()
            os._exit(42) if fault == "crash" else time.sleep(3600)
    synchronise()
    if RANK == 0:
        mark("step")
        print("step", flush=True)
