"""What each rank runs. The ranks keep in step through a folder of the host, in which rank 0 leaves marks.

They run until there is a file ``go``. A file ``hang`` makes the culprit hang, once.
"""

import itertools
import os
import signal
import sys
import time
import uuid
from pathlib import Path

MARKS, POD, RUN = Path("/marks"), os.environ["POD"], uuid.uuid4()
RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["RANK"])
RANKS, IS_CULPRIT = range(int(os.environ["AIRFLOW_MPI_NP"])), int(os.environ["CULPRIT"]) == RANK
OWN = MARKS / f"{POD.split('-')[2]}.{os.environ['AIRFLOW_MPI_RESTART']}"


def meet(step: int) -> None:
    draft = OWN / f"draft.{RANK}"
    draft.symlink_to(POD)
    draft.replace(OWN / f"{step}.{RANK}")
    for rank in RANKS:
        while not (OWN / f"{step}.{rank}").is_symlink():
            time.sleep(0.2)


def mark(what: str) -> None:
    if RANK == 0:
        pods = ",".join(str((OWN / f"0.{rank}").readlink()) for rank in RANKS)
        with (MARKS / "marks").open("a") as file:
            file.write(f"{what} {RUN} {pods}\n")


signal.signal(signal.SIGTERM, lambda *_: os._exit(int(os.environ["ON_SIGTERM"])))
OWN.mkdir(exist_ok=True)
meet(0)
mark("start")
for step in itertools.count(1):
    print("step", step)
    time.sleep(0.8)
    if IS_CULPRIT and (MARKS / "hang").exists():
        (MARKS / "hang").unlink()
        time.sleep(3600)
    mark("alive")
    if RANK == 0 and (MARKS / "go").exists():
        (OWN / f"last.{step}").touch()
    meet(step)
    if (OWN / f"last.{step}").exists():
        break
if RANK == 0:
    print(f'::result::"{RUN}"')
mark("end")
meet(-1)
sys.exit(int(os.environ["CODE"]) if IS_CULPRIT else 0)
