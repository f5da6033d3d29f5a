"""From a spec to the processes that run it here."""

import json
import os
import shlex
import site
import socket
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.backend_values import Log
from airflow_mpi_provider.job.spec.command_line import literal_ranks, routes_output
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec, MpirunSpec
from airflow_mpi_provider.job.spec.problems import Problem, invalid
from airflow_mpi_provider.job.spec.shell_line import first_script
from airflow_mpi_provider.job.stored.tracking import Attempt, Record
from airflow_mpi_provider.kubernetes.render import wrapper
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.local.ignored_settings import ignored_settings
from airflow_mpi_provider.local.installed_mpi import Mpi, search_path
from airflow_mpi_provider.local.job_folder import HOSTFILE, JobFolder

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


@dataclass(frozen=True)
class LocalPlan:
    name: str
    kind: str
    record: Record
    job_folder: JobFolder
    processes: tuple[Process, ...]
    files: dict[Path, str]
    ignored: list[str]

    def shown(self) -> list[Manifest]:
        processes = [{"name": process.name, "command": list(process.argv)} for process in self.processes]
        return [
            {
                "name": self.name,
                "working_dir": str(self.job_folder.working_dir),
                "processes": processes,
                "ignored": self.ignored,
            }
        ]


def plan_locally(spec: JobSpec, attempt: Attempt, info: Log) -> LocalPlan:
    _check_supported(spec)
    planner = _Planner(spec, attempt)
    FRAMEWORKS[spec.kind].run_locally(spec, planner)
    processes, ignored = planner.processes, planner.ignored
    info(planner.summary or f"Running {len(processes)} processes on this machine.")
    if ignored:
        info(f"The local back end ignores these cluster-only settings: {', '.join(ignored)}.")
    if spec.files or spec.code:
        info(f"Files and code are below {planner.job_folder.root}; commands and variables point there.")

    ignored_in_record = {"max_restarts": 0, "clean_pod_policy": "All", "backoff_limit": 0, "gang": None}
    record = spec.record(attempt, Counter(each.role for each in processes)).model_copy(
        update=ignored_in_record
    )
    return LocalPlan(
        planner.name, spec.kind, record, planner.job_folder, tuple(processes), planner.files, ignored
    )


def _check_supported(spec: JobSpec) -> None:
    found = []
    if spec.code and spec.code.path is None:
        found.append(Problem("code", 'backend="local" fetches nothing; check it out, and give {"path": …}'))
    if (size := spec.processes) > MAX_PROCESSES:
        text = f'backend="local" starts at most {MAX_PROCESSES} processes, and this job needs {size:,}'
        found.append(Problem(spec.counts[0], text))
    if found:
        raise invalid(found)


class _Planner:
    """The `Machine` on which a framework starts its job."""

    def __init__(self, spec: JobSpec, attempt: Attempt) -> None:
        self.name = attempt.name(spec.name)
        self.job_folder = JobFolder(spec)
        self.files: dict[Path, str] = {}
        self.processes: list[Process] = []
        self.ignored, self.summary = ignored_settings(spec), ""
        self._spec, self._from_airflow = spec, attempt.from_airflow
        self._defaults = {name: os.environ[name] for name in _LIBRARY_PATHS if name in os.environ} | {
            "PATH": f"{self.job_folder.bin}{os.pathsep}{search_path()}",
            "HOME": str(self.job_folder.home),
            "TMPDIR": str(self.job_folder.tmp),
            "PYTHONUNBUFFERED": "1",
            **({"PYTHONUSERBASE": site.getuserbase()} if site.ENABLE_USER_SITE else {}),
            **attempt.context,
            "AIRFLOW_MPI_JOB_ID": attempt.job_id,
            "AIRFLOW_MPI_RESTART": str(attempt.restarts),
            "AIRFLOW_MPI_LOCAL_ROOT": str(self.job_folder.root),
        }

    def free_port(self) -> int:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            return int(probe.getsockname()[1])

    def run(
        self,
        group: Group,
        index: int,
        variables: Mapping[str, str],
        defaults: Mapping[str, str] = {},
        rank: int | None = None,
    ) -> None:
        env, line = {**defaults, **self._env(group), **variables}, self._words(group.program)
        name = f"{self.name}-{group.role}-{index}"
        if rank is not None:
            line = self._rank_line(name, [{"below": rank + 1, "argv": line, "env": {}}], rank)
        self.processes.append(Process(name, group.role, index, self._after_setup(line, name), env))

    def _rank_line(
        self, name: str, roles: list[Any], rank: int | None = None, *, raw: bool = False
    ) -> tuple[str, ...]:
        path = self.job_folder.folder / f"{name}.json"
        self.files[path] = json.dumps({"rank": rank, "raw": raw, "roles": roles})
        return (sys.executable, "-I", "-S", str(Path(__file__).with_name("rank.py")), str(path))

    def mpirun(self, spec: MpirunSpec) -> None:
        mpi, mpirun_args = Mpi.installed(), spec.mpirun_args
        if mpirun_args and (spec.implementation == "OpenMPI") != (mpi.implementation == "OpenMPI"):
            self.ignored, mpirun_args = [*self.ignored, "mpirun_args"], ()
        self.summary = (
            f"Running {spec.processes} rank(s) on this machine, with {mpi.mpirun} ({mpi.implementation})."
        )
        hostfile = self.job_folder.inside(HOSTFILE)
        self.files[hostfile] = mpi.hostfile(spec.slots)
        ours = mpi.variables(hostfile, self.job_folder.tmp)
        ranks = literal_ranks(spec.launch_line) or spec.processes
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
            count = () if literal_ranks(("mpirun", *mpirun_args)) else ("-np", str(spec.processes))
            rank = self._rank_line("ranks", roles, raw=routes_output(mpirun_args))
            line = (mpi.mpirun, *count, *mpi.tagging(self._words(mpirun_args)), *rank)
        self.processes.append(
            Process(f"{self.name}-{lead.role}", lead.role, 0, self._after_setup(line, lead.role), env)
        )

    def _words(self, words: Sequence[str]) -> tuple[str, ...]:
        return tuple(map(self.job_folder.relocated, words))

    def _own(self, group: Group) -> dict[str, str]:
        values = {name: variable.value for name, variable in group.env_vars.items()}
        read = {
            name: self._from_airflow[each.in_airflow]
            for name, each in group.env_vars.items()
            if each.in_airflow
        }
        return {
            name: self.job_folder.relocated(value) for name, value in values.items() if value is not None
        } | read

    def _env(self, group: Group) -> dict[str, str]:
        return self._defaults | self._own(group)

    def _after_setup(self, line: tuple[str, ...], name: str) -> tuple[str, ...]:
        spec, folder = self._spec, self.job_folder
        if not (spec.setup or spec.requirements or spec.code):
            return line
        values = {
            "am_run": folder.tmp / name,
            "am_code": folder.working_dir / "code" if spec.code else "",
            "am_code_script": first_script(spec.program or spec.line(spec.groups()[0])),
            "am_code_links": "1" if spec.working_dir is None else "",
        }
        if spec.requirements:
            values["AIRFLOW_MPI_REQUIREMENTS"] = path = folder.folder / "requirements.txt"
            self.files[path] = folder.relocated("\n".join(spec.requirements))
        settings = " ".join(f"{key}={shlex.quote(str(value))}" for key, value in values.items())
        prepare = f"{settings}; . {shlex.quote(str(wrapper.SCRIPTS / 'prepare.sh'))}"
        # A `setup` that exits with 0 must not pass for a program that did.
        steps = (f"trap '{_SETUP_ENDED}' EXIT", folder.relocated(spec.setup or ""), prepare, "trap - EXIT")
        return (self._spec.shell, "-ec", "\n".join((*steps, f"exec {shlex.join(line)}")), "setup")


def _changes(launcher: dict[str, str], rank: dict[str, str]) -> dict[str, str | None]:
    """What a rank cannot inherit. The rest it must, since `setup` may have changed it."""
    # A shell on the way drops names such as a.b.
    names = (n for n in launcher | rank if launcher.get(n) != rank.get(n) or not n.isidentifier())
    return {name: rank.get(name) for name in names}
