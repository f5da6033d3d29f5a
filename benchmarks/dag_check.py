"""How long `check_dag` takes for a DAG of 100 training tasks."""

import asyncio
import statistics
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

from benchmarks.table import Row, figure
from benchmarks.testbed import Settings
from benchmarks.triggerer import airflow_environment

_GOAL_SECONDS = 2
_FILES = 200
_CASES = {
    "plain": "with templates and upstream outputs",
    "code": f"that also share a repository of {_FILES} files",
    "functions": "that are decorated functions",
    "mapped": "that are the indexes of one mapped task",
}
# Each check has a new process, so that the time includes importing the checker.
_PROGRAM = """
import sys, time
from airflow.sdk import DAG, Param, task
from airflow_mpi_provider import MPIJobOperator, PyTorchJobOperator

case, count, repository = sys.argv[1], int(sys.argv[2]), sys.argv[3]
shared = {
    "image": "trainer:1",
    "workers": "{{ params.workers }}",
    "resources_per_worker": {"gpu": 8, "memory": "64Gi"},
    "env_vars": {"DAY": "{{ ds }}", "BUCKET": "{{ var.value.bucket }}"},
    "checkpoints": {"pvc": "models", "previous": True},
}
if case == "code":
    shared["code"] = {"path": repository}

def fit(seed):
    return seed

with DAG("many", params={"workers": Param(8, type="integer")}) as dag:
    if case == "mapped":
        seeds = [["--seed", seed] for seed in range(count)]
        PyTorchJobOperator.partial(task_id="train", command="python train.py", **shared).expand(args=seeds)
    mounts = {}
    for number in range(0 if case == "mapped" else count):
        own = {"task_id": f"train_{number}", "mounts": mounts, **shared}
        if case == "functions":
            train = task.pytorch(**own)(fit)(number).operator
        else:
            operator = (PyTorchJobOperator, MPIJobOperator)[number % 2]
            train = operator(command=f"python train.py --seed {number} --day {{{{ ds }}}}", **own)
        mounts = {"/model": train.output["checkpoints"]}

began = time.perf_counter()
cpu_before = time.process_time()
from airflow_mpi_provider.testing import check_dag
checked = check_dag(dag)
seconds = time.perf_counter() - began
cpu_seconds = time.process_time() - cpu_before
assert sum(bool(job.manifests) for jobs in checked.jobs.values() for job in jobs) == count
print(seconds, cpu_seconds)
"""


class _Time(NamedTuple):
    seconds: float
    cpu_seconds: float


async def measure(settings: Settings) -> AsyncIterator[Row]:
    folder = settings.new_folder("dag-check")
    program = folder / "many.py"
    program.write_text(_PROGRAM)
    repository = _repository(folder / "repository")
    count = settings.size(100)
    for case, description in _CASES.items():
        arguments = (str(program), case, str(count), str(repository))
        times = [await _timed(arguments, folder / "home") for _ in range(settings.size(3))]
        seconds = statistics.median(each.seconds for each in times)
        cpu_seconds = statistics.median(each.cpu_seconds for each in times)
        name = f"`check_dag` for {count} tasks {description}"
        figures = f"{figure(seconds)} s, {figure(cpu_seconds)} s CPU"
        yield Row(name, figures, goal=f"< {_GOAL_SECONDS} s", met=seconds < _GOAL_SECONDS)


def _repository(folder: Path) -> Path:
    package = folder / "src" / "trainer"
    package.mkdir(parents=True)
    for number in range(_FILES):
        lines = (f"VALUE_{line} = {number * line}\n" for line in range(300))
        (package / f"module_{number}.py").write_text("".join(lines))
    return folder


async def _timed(arguments: tuple[str, ...], home: Path) -> _Time:
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, env=airflow_environment(home), stdout=PIPE
    )
    output, _ = await process.communicate()
    if process.returncode:
        raise RuntimeError("The check failed.")
    return _Time(*map(float, output.splitlines()[-1].split()))
