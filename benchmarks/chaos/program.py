"""What each rank runs. The ranks keep in step through a folder of the host, in which rank 0 leaves marks.

They run until there is a file ``go``. A file ``hang.RUN`` or ``crash.RUN`` makes the culprit of that run hang
or crash. A file ``flood`` makes rank 0 print enough to have its result rotated out of the log.
"""

import itertools
import os
import signal
import sys
import time
import uuid
from pathlib import Path

MARKS = Path("/marks")
POD = os.environ["POD"]
ATTEMPT = POD.split("-")[2]
JOB_ID = os.environ["AIRFLOW_MPI_JOB_ID"]
ALTERNATIVE = os.environ["ALTERNATIVE"]
RESTART = os.environ["AIRFLOW_MPI_RESTART"]
TRY = os.environ["AIRFLOW_CTX_TRY_NUMBER"]
OWN = MARKS / f"{JOB_ID}.{TRY}.{ALTERNATIVE}.{ATTEMPT}.{RESTART}"
RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["RANK"])
RANKS = range(int(os.environ["AIRFLOW_MPI_NP"]))
IS_CULPRIT = int(os.environ["CULPRIT"]) == RANK
FLOOD_LINES = 12_000
ROTATION_SECONDS = 12
"""The kubelet rotates a log of over 10 MiB at its next check, and checks every 10 s."""

run = str(uuid.uuid4())
"""The id of this run. Once the ranks have met, all have that of rank 0."""
has_started = False


def pause(seconds: float) -> None:
    """Sleep. The culprit can crash in any pause, also in that which follows SIGTERM."""
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        if IS_CULPRIT and (MARKS / f"crash.{run}").exists():
            (MARKS / f"crashed.{run}").touch()
            os._exit(int(os.environ["CRASH_CODE"]))
        time.sleep(0.2)


def save_and_exit(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    seconds = int(os.environ["SAVE_SECONDS"])
    pause(seconds)
    if seconds and has_started:
        # Every rank leaves this mark, so that a run which starts while any of them saves is noticed.
        write_mark("saved")
    os._exit(int(os.environ["ON_SIGTERM"]))


def meet(step: int) -> None:
    draft = OWN / f"draft.{RANK}"
    draft.symlink_to(POD)
    draft.replace(OWN / f"{step}.{RANK}")
    for rank in RANKS:
        while not (OWN / f"{step}.{rank}").is_symlink():
            pause(0.2)


def mark(what: str) -> None:
    if RANK == 0:
        write_mark(what)


def write_mark(what: str) -> None:
    pods = [str((OWN / f"0.{rank}").readlink()) for rank in RANKS]
    workers = len(set(pods))
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        # mpirun gives the ranks its own value of each variable whose name starts with OMPI_.
        pods.append(os.environ["OMPI_LAUNCHER_POD"])
    with (MARKS / "marks").open("a") as file:
        file.write(f"{what} {run} {','.join(pods)} {JOB_ID} {ALTERNATIVE} {RESTART} {workers}\n")


def report() -> None:
    floods = (MARKS / "flood").exists()
    if floods:
        for number in range(FLOOD_LINES):
            print(number, "x" * 1000)
    print(f'::result::"{run}"')
    if floods:
        pause(ROTATION_SECONDS)


signal.signal(signal.SIGTERM, save_and_exit)
OWN.mkdir(exist_ok=True)
if RANK == 0:
    (OWN / "run").write_text(run)
meet(0)
run = (OWN / "run").read_text()
mark("start")
has_started = True
for step in itertools.count(1):
    print("step", step)
    pause(0.8)
    if IS_CULPRIT and (MARKS / f"hang.{run}").exists():
        time.sleep(3600)
    mark("alive")
    if RANK == 0 and (MARKS / "go").exists():
        (OWN / f"last.{step}").touch()
    meet(step)
    if (OWN / f"last.{step}").exists():
        break
if RANK == 0:
    report()
mark("end")
meet(-1)
sys.exit(int(os.environ["CODE"]) if IS_CULPRIT else 0)
