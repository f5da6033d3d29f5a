"""MXNet: a scheduler, parameter servers and workers, each of which runs the program itself."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import Field

from airflow_mpi_provider.frameworks.base import Framework
from airflow_mpi_provider.job.launch_plan import LaunchPlan, NamedPort, RolePlan, Site, Start
from airflow_mpi_provider.job.spec.command_line import argv
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec, Replicas
from airflow_mpi_provider.job.spec.pod_options import ProgramRole
from airflow_mpi_provider.job.spec.problems import Problem
from airflow_mpi_provider.job.spec.values import Count, ParsedLiteral, Whole

PORT = NamedPort("mxjob-port", 9091)


class IndexedRole(ProgramRole):
    overrides: Annotated[dict[Whole, ProgramRole], ParsedLiteral] = Field(default_factory=dict)


class MXNetSpec(JobSpec):
    kind: Literal["mxnet"] = "mxnet"
    workers: Count = 1
    servers: Replicas = 1
    scheduler: ProgramRole | None = None
    server: IndexedRole | None = None
    worker: IndexedRole | None = None

    roles = ("worker", "server", "scheduler")
    counts = ("workers", "servers")
    optional_count = "servers"

    def groups(self) -> tuple[Group, ...]:
        return (
            *self._running(self._group("scheduler", computes=False), self.scheduler),
            *self._split(self._group("server", computes=False), self.server, self.servers),
            *self._split(self._group("worker", computes=True), self.worker, self.workers),
        )

    def _running(self, group: Group, *roles: ProgramRole | None) -> list[Group]:
        command = self.command
        args = self.args
        for role in filter(None, roles):
            group = group.with_role(role)
            if role.command is not None:
                command = role.command
                args = ()
            if role.args is not None:
                args = role.args
        return self._on_templates((replace(group, program=argv(command, args, self.shell)), roles))

    def _split(self, group: Group, role: IndexedRole | None, count: int) -> Iterator[Group]:
        """One group for each override, and one for each run of pods between them."""
        overrides = {index: own for index, own in role.overrides.items() if index < count} if role else {}
        for first, end in pairwise(sorted({0, count, *overrides, *(index + 1 for index in overrides)})):
            name = f"{group.role}-{first}" if overrides else group.role
            part = replace(group, name=name, first_index=first, replicas=end - first)
            yield from self._running(part, role, overrides.get(first))

    def problems(self) -> Iterator[Problem]:
        for name, role, count in (
            ("server", self.server, self.servers),
            ("worker", self.worker, self.workers),
        ):
            overrides = role.overrides if role else {}
            for index in overrides:
                if index >= count:
                    yield Problem(
                        f"{name}.overrides.{index}", f"indices run from 0 to {count - 1}", self.sizes
                    )
        groups = self.groups()
        manifest = self.manifest
        if manifest and groups[0].role != "scheduler" and sum(group.replicas for group in groups) > 1:
            text = "is required for more than one pod"
            yield Problem("manifest.spec.mxReplicaSpecs.Scheduler", text, self.sizes)
        if not manifest and (idle := dict.fromkeys(group.role for group in groups if not group.program)):
            text = f"is required, since {' and '.join(idle)} have none"
            yield Problem("command", text, ("command", *self.roles))
        if self.backoff_limit not in (0, manifest and manifest.retries):
            yield Problem("backoff_limit", "MXNet cannot take back a failed role; use the task's retries")


def _launch_plan(spec: MXNetSpec, site: Site) -> LaunchPlan:
    groups = spec.groups()
    has_scheduler = groups[0].role == "scheduler"
    workers = sum(group.replicas for group in groups if group.role == "worker")
    servers = sum(group.replicas for group in groups if group.role == "server")
    common = {
        "AIRFLOW_MPI_NP": str(workers),
        "DMLC_PS_ROOT_URI": "{lead_host}" if has_scheduler else "",
        "DMLC_PS_ROOT_PORT": "{lead_port}" if has_scheduler else "0",
        "DMLC_NUM_SERVER": str(servers),
        "DMLC_NUM_WORKER": str(workers),
    }
    if site.is_loopback:
        common["DMLC_NODE_HOST"] = "127.0.0.1"
    return LaunchPlan({group.name: _role_plan(group, common) for group in groups}, lead_port=PORT)


def _role_plan(group: Group, common: dict[str, str]) -> RolePlan:
    variables = common | {"DMLC_ROLE": group.role}
    defaults = {}
    if group.role == "worker":
        variables["DMLC_WORKER_ID"] = "{index}"
    elif group.role == "server":
        defaults["DMLC_SERVER_ID"] = "{index}"
    return RolePlan(Start.PER_POD, group.program, 1, variables, defaults, decides=group.role != "server")


MXNET = Framework(
    name="mxnet",
    spec=MXNetSpec,
    launch_plan=_launch_plan,
    container="mxnet",
    lead="scheduler",
    peer_names="DMLC_PS_ROOT_URI or MX_CONFIG",
)
