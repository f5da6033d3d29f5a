"""GPUs that a test gives and takes, and a program that resumes from its checkpoint on any number of them."""

import time
from contextlib import contextmanager

import pytest

from tests.support.kube import wait_for

_NODE = "sandbox"

# Rank 0 counts steps, and saves only when it is told to stop. The program ends once the file "end" exists.
PROGRAM = """
import os, pathlib, signal, sys, time
env = os.environ
rank = int(env.get("RANK") or env.get("PMI_RANK") or env.get("OMPI_COMM_WORLD_RANK") or 0)
size = env.get("WORLD_SIZE") or env.get("PMI_SIZE") or env.get("OMPI_COMM_WORLD_SIZE") or 1
assert env.get("AIRFLOW_MPI_NP", size) == size or "TORCHELASTIC_ERROR_FILE" in env, env["AIRFLOW_MPI_NP"]
saved = pathlib.Path("/notes/saved")
step = int(saved.read_text()) if saved.exists() else 0
def save(*_):
    time.sleep(float(env.get("SAVE_SECONDS", 0.5)))
    if rank == 0:
        saved.write_text(str(step))
        print(f"saved step {step}", flush=True)
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
with open(f"/notes/run-{env['AIRFLOW_MPI_RESTART']}", "a") as file:
    print(rank, size, env["AIRFLOW_MPI_POD"], step, file=file)
while not os.path.exists("/notes/end"):
    step += 1
    time.sleep(0.1)
sys.exit(int(open("/notes/end").read()))
"""


class Pool:
    """A sort of GPU that only one test knows, on the sandbox's first node."""

    def __init__(self, kube, name):
        self._kube = kube
        self.resource = f"{name}.{kube.namespace}/gpu"

    @property
    def one_each(self):
        return {"resources_per_worker": {self.resource: 1}}

    def resize(self, gpus):
        """Pods that hold one keep it."""
        amount = {self.resource: None if gpus is None else str(gpus)}
        self._kube.patch_status("nodes", _NODE, {"capacity": amount, "allocatable": amount})
        time.sleep(0.5)  # The kubelet must not hear of a pod before it has heard of the GPUs.


@contextmanager
def gpu_pool(kube, name="h100"):
    made = Pool(kube, name)
    try:
        yield made
    finally:
        made.resize(None)


@pytest.fixture
def pool(kube):
    with gpu_pool(kube) as made:
        yield made


class Training:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def job(self, kind="pytorch", **params):
        job = {
            "kind": kind,
            "files": {"/train.py": {"text": PROGRAM}},
            "command": ["python3", "/train.py"],
            "mounts": {"/notes": {"host_path": str(self.folder)}},
        }
        return job | ({"independent_ranks": True} if kind == "pytorch" else {}) | params

    def _ranks(self, run):
        file = self.folder / f"run-{run}"
        return sorted(line.split() for line in file.read_text().splitlines()) if file.exists() else []

    def pods(self, run):
        """Wait for all ranks of this run, and return their pods in the order of the ranks."""

        def all_ranks():
            ranks = self._ranks(run)
            return ranks if ranks and len(ranks) >= int(ranks[0][1]) else None

        ranks = wait_for(all_ranks, f"run {run}", 150)
        assert [(int(rank), int(size)) for rank, size, *_ in ranks] == [
            (n, len(ranks)) for n in range(len(ranks))
        ]
        return [pod for _, _, pod, _ in ranks]

    def first_step(self, run):
        return int(self._ranks(run)[0][3])

    @property
    def runs(self):
        return sorted(int(file.name.removeprefix("run-")) for file in self.folder.glob("run-*"))

    def end(self, code=0):
        (self.folder / "draft").write_text(str(code))
        (self.folder / "draft").rename(self.folder / "end")


@pytest.fixture
def training(tmp_path):
    return Training(tmp_path / "training")
