"""A framework's launch plan, carried out with processes that stand in for pods."""

import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from airflow_mpi_provider.agent import job as agent
from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.agent_files import new_key
from airflow_mpi_provider.job.backend_values import Log
from airflow_mpi_provider.job.launch_plan import Mpirun, Site, agent_job, agent_role, record_roles
from airflow_mpi_provider.job.script_settings import Settings, setup_settings
from airflow_mpi_provider.job.spec.checkpoints import OWN_PATH
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec, MpirunSpec
from airflow_mpi_provider.job.spec.pipelines import with_failing_pipes
from airflow_mpi_provider.job.spec.problems import Problem, invalid
from airflow_mpi_provider.job.stored.tracking import Attempt, Record
from airflow_mpi_provider.local.ignored_settings import ignored_settings
from airflow_mpi_provider.local.job_folder import JobFolder
from airflow_mpi_provider.local.kubelet import GRACE
from airflow_mpi_provider.local.mpirun import LocalMpirun
from airflow_mpi_provider.local.pod_folder import PodFolder
from airflow_mpi_provider.local.variables import Variables
from airflow_mpi_provider.local.volumes import volume_folders

API_VERSION = "airflow-mpi/local"
LOOPBACK = "127.0.0.1"
MAX_PROCESSES = 256
"""A size meant for a cluster must not take the worker's machine down."""
_OWN_PROCESS = Path("/proc/self/stat")


@dataclass(frozen=True)
class LocalPod:
    name: str
    role: str
    index: int
    folder: PodFolder
    program: tuple[str, ...]
    variables: Mapping[str, str]


@dataclass(frozen=True)
class Launch:
    """The part of a plan that depends on who starts the ranks."""

    summary: str
    pods: Sequence[LocalPod]
    """The lead comes first."""
    roles: Sequence[agent.Role]
    settings: Settings
    files: Mapping[Path, str | bytes]
    ignored: Sequence[str] = ()


@dataclass(frozen=True)
class LocalPlan:
    name: str
    kind: str
    record: Record
    job_folder: JobFolder
    pods: Sequence[LocalPod]
    """The lead comes first."""
    agent_job: agent.Job
    """It lacks the lead's port, and each pod's own paths."""
    settings: Settings
    files: Mapping[Path, str | bytes]
    ignored: Sequence[str]

    def shown(self) -> list[dict[str, Any]]:
        processes = [{"name": pod.name, "command": list(pod.program)} for pod in self.pods]
        return [
            {
                "name": self.name,
                "working_dir": str(self.job_folder.working_dir),
                "processes": processes,
                "ignored": list(self.ignored),
            }
        ]


def plan_locally(spec: JobSpec, attempt: Attempt, info: Log) -> LocalPlan:
    _check_supported(spec)
    planner = _Planner(spec, attempt)
    launch = planner.launch()
    plan = planner.plan(launch)
    info(launch.summary)
    if plan.ignored:
        info(f"The local back end ignores these cluster-only settings: {', '.join(plan.ignored)}.")
    if spec.files or spec.code:
        info(f"Files and code are below {plan.job_folder.root}; commands and variables point there.")
    for path, folder in plan.job_folder.volumes.items():
        info(f"{path} is {folder}; commands and variables point there.")
    return plan


def _check_supported(spec: JobSpec) -> None:
    if not _OWN_PROCESS.exists():
        raise InvalidJobError(
            'backend="local" needs Linux, and this machine has no /proc. '
            "Run Airflow in a Linux container, or give the job a cluster."
        )
    found = []
    if spec.code and spec.code.path is None:
        found.append(Problem("code", 'backend="local" fetches nothing; check it out, and give {"path": …}'))
    if (size := spec.processes) > MAX_PROCESSES:
        text = f'backend="local" starts at most {MAX_PROCESSES} processes, and this job needs {size:,}'
        found.append(Problem(spec.counts[0], text))
    if found:
        raise invalid(found)


class _Planner:
    def __init__(self, spec: JobSpec, attempt: Attempt) -> None:
        self._spec = spec
        self._attempt = attempt
        self._name = attempt.name(spec.name)
        self._groups = spec.groups()
        self._framework = FRAMEWORKS[spec.kind]
        self._job_folder = JobFolder(spec, volume_folders(spec, attempt))
        self._variables = Variables(spec, self._job_folder, attempt)
        self._launch_plan = self._framework.launch_plan(spec, self._site())

    def launch(self) -> Launch:
        mpirun = self._launch_plan.mpirun
        return self._launch_with_mpirun(mpirun) if mpirun else self._launch_in_pods()

    def plan(self, launch: Launch) -> LocalPlan:
        return LocalPlan(
            name=self._name,
            kind=self._spec.kind,
            record=self._record(launch),
            job_folder=self._job_folder,
            pods=launch.pods,
            agent_job=self._agent_job(launch),
            settings={**self._settings(), **launch.settings},
            files={**self._files(), **launch.files},
            ignored=(*ignored_settings(self._spec), *launch.ignored),
        )

    def _site(self) -> Site:
        # Each pod's agent fills the placeholder with the number of its own folder.
        any_pod = PodFolder(self._job_folder.of_pod("{pod}"))
        return Site(
            has_devices=bool(self._groups[0].resources.devices),
            grace=GRACE,
            torchrun_rank_script=str(any_pod.torchrun_rank_script),
            is_loopback=True,
        )

    def _pod_folder(self, number: int) -> PodFolder:
        return PodFolder(self._job_folder.of_pod(str(number)))

    def _launch_with_mpirun(self, mpirun: Mpirun) -> Launch:
        spec = self._spec
        assert isinstance(spec, MpirunSpec)
        launcher = LocalMpirun(spec, mpirun, self._job_folder, self._variables)
        group = self._groups[0]
        name = f"{self._name}-{group.role}"
        folder = self._pod_folder(0)
        role = agent_role(spec, group, self._launch_plan)
        variables = launcher.lead_variables() | self._agent_variables(name, group, 0)
        return Launch(
            summary=launcher.summary,
            pods=[LocalPod(name, group.role, 0, folder, launcher.line(folder), variables)],
            roles=[role._replace(ranks=spec.slots, has_checkpoints=spec.checkpoints is not None)],
            settings=launcher.settings(),
            files=launcher.files(folder),
            ignored=["mpirun_args"] if launcher.ignores_options else [],
        )

    def _launch_in_pods(self) -> Launch:
        pods: list[LocalPod] = []
        for group in self._groups:
            for index in group.indexes:
                pods.append(self._pod(group, index, len(pods)))
        roles = [self._role(group) for group in self._groups]
        processes = sum(role.pods * (role.ranks if role.start == agent.PER_RANK else 1) for role in roles)
        return Launch(
            summary=f"Running {processes} processes on this machine.",
            pods=pods,
            roles=roles,
            settings={},
            files={self._job_folder.key: new_key()},
        )

    def _pod(self, group: Group, index: int, number: int) -> LocalPod:
        name = f"{self._name}-{group.role}-{index}"
        program = self._job_folder.relocated_words(self._launch_plan.roles[group.name].program)
        variables = self._variables.of(group) | self._agent_variables(name, group, index)
        return LocalPod(
            name, group.role, index, self._pod_folder(number), with_failing_pipes(program), variables
        )

    def _role(self, group: Group) -> agent.Role:
        """Its positions get the names of its pods, such as ``worker-3``."""
        role = agent_role(self._spec, group, self._launch_plan)
        return role._replace(name=group.role, first_number=group.first_index)

    def _agent_variables(self, pod_name: str, group: Group, index: int) -> dict[str, str]:
        variables = {
            "AIRFLOW_MPI_POD": pod_name,
            "AIRFLOW_MPI_POD_ADDRESS": LOOPBACK,
            "AIRFLOW_MPI_NODE": socket.gethostname(),
            "AIRFLOW_MPI_GROUP": group.role,
            "AIRFLOW_MPI_INDEX": str(index),
        }
        if self._spec.requirements:
            variables["AIRFLOW_MPI_REQUIREMENTS"] = str(self._job_folder.requirements)
        return variables

    def _agent_job(self, launch: Launch) -> agent.Job:
        spec = self._spec
        job = agent_job(spec, self._launch_plan, self._name, launch.roles, self._attempt)
        return job._replace(
            checks_gpus=bool(self._groups[0].resources.gpus),
            in_cluster=False,
            training_folder=str(self._job_folder.volumes[OWN_PATH].parent) if spec.checkpoints else "",
            lead_host=LOOPBACK,
            key_file=str(self._job_folder.key),
            grace=GRACE,
            start_timeout=spec.limits.start,
            restart_on=self._restart_on(),
            prints_in_pods=not self._launch_plan.lead_speaks_for_all,
            secret_mounts=[str(self._job_folder.inside(path)) for path in spec.files],
        )

    def _restart_on(self) -> tuple[str | int, ...]:
        """A restart after a hardware fault needs another machine."""
        return tuple(cause for cause in self._spec.restart_on if cause != "hardware")

    def _record(self, launch: Launch) -> Record:
        counts = Counter(pod.role for pod in launch.pods)
        lead_hosts_ranks = bool(self._launch_plan.mpirun or self._groups[0].slots)
        roles = record_roles(
            self._launch_plan, self._groups, self._framework.lead, counts, lead_hosts_ranks=lead_hosts_ranks
        )
        known = {
            "roles": roles,
            "agent": True,
            "restart_on": self._restart_on(),
            "clean_pod_policy": "All",
            "backoff_limit": 0,
            "gang": None,
        }
        return self._spec.record(self._attempt, counts).model_copy(update=known)

    def _settings(self) -> Settings:
        folder = self._job_folder
        return {
            **setup_settings(self._spec, str(folder.code), starts_in_root=folder.working_dir == folder.root),
            "setup": folder.relocated(self._spec.setup or ""),
            "pythons": str(folder.python),
            "needs_agent": True,
            "may_dial": True,
        }

    def _files(self) -> dict[Path, str]:
        if not self._spec.requirements:
            return {}
        requirements = self._job_folder.relocated("\n".join(self._spec.requirements))
        return {self._job_folder.requirements: requirements}
