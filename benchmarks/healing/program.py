"""A program that saves a checkpoint at each step, under MPI or PyTorch, and notes when each step ended.

A file ``crash`` or ``hang`` makes rank 1 do that, once. Its steps are pauses, so that no way lacks a core.
"""

import os
import time
from datetime import timedelta
from pathlib import Path

STARTED = time.time()
FOLDER = Path("/shared")
RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["RANK"])
RANKS = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ["WORLD_SIZE"])


def mark(what: str, at: float) -> None:
    with (FOLDER / "marks").open("a") as file:
        file.write(f"{what} {at} {STARTED} {RANKS}\n")


def container_start() -> float:
    """When this container's first process started. The kubelet reports that late, and in whole seconds."""
    fields = Path("/proc/1/stat").read_text().rpartition(") ")[2].split()
    since_boot = int(fields[19]) / os.sysconf("SC_CLK_TCK")
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted + since_boot


def is_asked_to(fault: str) -> bool:
    request = FOLDER / fault
    if RANK != 1 or not request.exists():
        return False
    request.unlink()
    return True


mark("container", container_start())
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
    if is_asked_to("crash"):
        os._exit(42)
    if is_asked_to("hang"):
        time.sleep(3600)
    synchronise()
    if RANK == 0:
        mark("step", time.time())
        print("step", flush=True)
