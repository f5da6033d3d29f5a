"""From a spec to the processes that run it here."""

import json
import os
import shlex
import site
import socket
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from airflow_mpi_provider.backends.base import Say
from airflow_mpi_provider.backends.local.ignored import ignored_settings
from airflow_mpi_provider.backends.local.mpi import Mpi, search_path
from airflow_mpi_provider.backends.local.scratch import HOSTFILE, Scratch
from airflow_mpi_provider.render.plan import Plan
from airflow_mpi_provider.spec.checks import Problem
from airflow_mpi_provider.spec.command_line import literal_ranks
from airflow_mpi_provider.spec.groups import Group
from airflow_mpi_provider.spec.jobs import JobSpec, LaunchedSpec, MXNetSpec
from airflow_mpi_provider.spec.kinds import KindName
from airflow_mpi_provider.spec.parse import invalid
from airflow_mpi_provider.spec.tracking import CONTROL, RECORD, Attempt, Record

API_VERSION = "airflow-mpi/local"
MAX_PROCESSES = 256
"""A size meant for a cluster must not take the worker's machine down."""
_LIBRARY_PATHS = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
_SETUP_ENDED = (
    'code=$?; echo "airflow-mpi: setup ended with exit code $code, so the program was not started" >&2; '
    "exit $((code ? code : 1))"
)


@dataclass(frozen=True)
class Process:
    """What stands in for one pod."""

    name: str
    role: str
    index: int
    argv: tuple[str, ...]
    env: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class LocalPlan(Plan):
    """``root`` only describes the job to its user."""

    name: str
    kind: KindName
    record: Record
    scratch: Scratch
    processes: tuple[Process, ...]
    files: dict[Path, str]


def plan_locally(spec: JobSpec, attempt: Attempt, say: Say) -> LocalPlan:
    _refuse_impossible(spec, attempt)
    planner = _Planner(spec, attempt)
    ignored = ignored_settings(spec)
    if isinstance(spec, LaunchedSpec):
        mpi = Mpi.installed()
        wanted = getattr(spec, "mpi_implementation", "OpenMPI")
        foreign = (wanted == "OpenMPI") != (mpi.implementation == "OpenMPI")
        ignored += ["mpirun_args"] if foreign and spec.mpirun_args else []
        processes = [planner.launcher(spec, mpi, () if foreign else spec.mpirun_args)]
        say(f"Running {spec.ranks} rank(s) on this machine, with {mpi.mpirun} ({mpi.implementation}).")
    else:
        assert isinstance(spec, MXNetSpec)
        processes = list(planner.roles(spec))
        say(f"Running {len(processes)} processes on this machine.")
    if ignored:
        say(f"The local back end ignores these cluster-only settings: {', '.join(ignored)}.")
    if spec.files or spec.code:
        say(f"Shipped files are below {planner.scratch.root}; commands and variables are changed to match.")

    record = Record(
        job_id=attempt.job_id,
        task=attempt.task,
        spec_hash=spec.digest(),
        attempt=attempt.number,
        restarts=attempt.restarts,
        run_seconds=attempt.run_seconds,
        clean_pod_policy="All",
        limits=spec.limits,
        pods=Counter(process.role for process in processes),
        backoff_limit=0,
    )
    described = {
        "apiVersion": API_VERSION,
        "kind": "LocalJob",
        "metadata": {"name": planner.name, "annotations": {RECORD: record.model_dump_json()}},
        "spec": {
            "workingDir": str(planner.scratch.working_dir),
            "processes": [{"name": process.name, "command": list(process.argv)} for process in processes],
            "ignored": ignored,
        },
    }
    return LocalPlan(
        described,
        name=planner.name,
        kind=spec.kind,
        record=record,
        scratch=planner.scratch,
        processes=tuple(processes),
        files=planner.files,
    )


def _refuse_impossible(spec: JobSpec, attempt: Attempt) -> None:
    found = []
    if not attempt.supervised:
        found.append(
            Problem("wait", 'must be True with backend="local", whose processes end with their task')
        )
    if spec.code and spec.code.path is None:
        found.append(Problem("code", 'backend="local" fetches nothing; check it out, and give {"path": …}'))
    size = spec.ranks if isinstance(spec, LaunchedSpec) else sum(group.replicas for group in spec.groups())
    if size > MAX_PROCESSES:
        text = f'backend="local" starts at most {MAX_PROCESSES} processes, and this job needs {size:,}'
        found.append(Problem("worker_sets" if spec.kind == "chainer" else "workers", text))
    if found:
        raise invalid(found)


class _Planner:
    def __init__(self, spec: JobSpec, attempt: Attempt) -> None:
        self.name = attempt.name(spec.name)
        self.scratch = Scratch(spec)
        self.files: dict[Path, str] = {}
        self._spec = spec
        self._defaults = {name: os.environ[name] for name in _LIBRARY_PATHS if name in os.environ} | {
            "PATH": f"{self.scratch.bin}{os.pathsep}{search_path()}",
            "HOME": str(self.scratch.home),
            "TMPDIR": str(self.scratch.tmp),
            "PYTHONUNBUFFERED": "1",
            **({"PYTHONUSERBASE": site.getuserbase()} if site.ENABLE_USER_SITE else {}),
            **attempt.context,
            "AIRFLOW_MPI_JOB_ID": attempt.job_id,
            "AIRFLOW_MPI_RESTART": str(attempt.restarts),
            "AIRFLOW_MPI_LOCAL_ROOT": str(self.scratch.root),
        }

    def launcher(self, spec: LaunchedSpec, mpi: Mpi, mpirun_args: Sequence[str]) -> Process:
        hostfile = self.scratch.inside(HOSTFILE)
        self.files[hostfile] = mpi.hostfile(spec.slots)
        ours = mpi.variables(hostfile, self.scratch.tmp)
        ranks = literal_ranks(spec.launch_line) or spec.ranks
        ours |= {"AIRFLOW_MPI_NP": str(ranks), "AIRFLOW_MPI_HOSTFILE": str(hostfile)}
        groups = spec.groups()
        lead, hosts = groups[0], [group for group in groups if group.slots]
        env = self._env(lead) | ours
        if spec.launch_line:
            # The user's mpirun starts the ranks itself, and they can only inherit.
            env = (
                {name: value for group in hosts for name, value in self._env(group).items()}
                | self._own(lead)
                | ours
            )
            line = self._words(spec.launch_line)
        else:
            bounds = accumulate(group.replicas * group.slots for group in hosts)
            roles = [
                {
                    "below": below,
                    "argv": self._words(spec.program),
                    "env": _changes(env, self._env(group) | ours),
                }
                for group, below in zip(hosts, bounds, strict=True)
            ]
            orders = self.scratch.folder / "ranks.json"
            self.files[orders] = json.dumps({"control": CONTROL, "roles": roles})
            count = () if literal_ranks(("mpirun", *mpirun_args)) else ("-np", str(spec.ranks))
            rank = (sys.executable, "-I", "-S", str(Path(__file__).with_name("rank.py")), str(orders))
            line = (mpi.mpirun, *count, *mpi.tagging(self._words(mpirun_args)), *rank)
        return Process(f"{self.name}-{lead.role}", lead.role, 0, self._after_setup(line), env)

    def roles(self, spec: MXNetSpec) -> Iterator[Process]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        for group in spec.groups():
            for index in range(group.first_index, group.first_index + group.replicas):
                env = self._env(group) | {
                    "DMLC_ROLE": group.role,
                    "DMLC_NUM_WORKER": str(spec.workers),
                    "DMLC_NUM_SERVER": str(spec.servers),
                    "DMLC_PS_ROOT_URI": "127.0.0.1",
                    "DMLC_PS_ROOT_PORT": str(port),
                    "DMLC_NODE_HOST": "127.0.0.1",
                    "AIRFLOW_MPI_NP": str(spec.workers),
                    **({} if group.role == "scheduler" else {f"DMLC_{group.role.upper()}_ID": str(index)}),
                }
                line = self._after_setup(self._words(group.program))
                yield Process(f"{self.name}-{group.role}-{index}", group.role, index, line, env)

    def _words(self, words: Sequence[str]) -> tuple[str, ...]:
        return tuple(map(self.scratch.relocated, words))

    def _own(self, group: Group) -> dict[str, str]:
        values = {name: variable.value for name, variable in group.env_vars.items()}
        return {name: self.scratch.relocated(value) for name, value in values.items() if value is not None}

    def _env(self, group: Group) -> dict[str, str]:
        return self._defaults | self._own(group)

    def _after_setup(self, line: tuple[str, ...]) -> tuple[str, ...]:
        if not self._spec.setup:
            return line
        # A `setup` that exits with 0 must not pass for a program that did.
        steps = (f"trap '{_SETUP_ENDED}' EXIT", self.scratch.relocated(self._spec.setup), "trap - EXIT")
        return (self._spec.shell, "-ec", "\n".join((*steps, f"exec {shlex.join(line)}")), "setup")


def _changes(launcher: dict[str, str], rank: dict[str, str]) -> dict[str, str | None]:
    """What a rank cannot inherit. The rest it must, since `setup` may have changed it."""
    # A shell on the way drops names such as a.b.
    names = (n for n in launcher | rank if launcher.get(n) != rank.get(n) or not n.isidentifier())
    return {name: rank.get(name) for name in names}
