"""MXNet: a scheduler, parameter servers and workers, each of which runs the program itself."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import Field

from airflow_mpi_provider.frameworks.base import Framework, Machine, Network
from airflow_mpi_provider.render import dns, wrapper
from airflow_mpi_provider.render.context import RenderContext
from airflow_mpi_provider.render.plan import Manifest
from airflow_mpi_provider.render.pods import Pods, merged
from airflow_mpi_provider.spec.command_line import argv
from airflow_mpi_provider.spec.groups import Group
from airflow_mpi_provider.spec.job import JobSpec, Replicas
from airflow_mpi_provider.spec.pod_options import ProgramRole
from airflow_mpi_provider.spec.problems import Problem
from airflow_mpi_provider.spec.values import Count, ParsedLiteral, Whole

_PORT_NAME = "mxjob-port"
_DEFAULT_PORT = 9091
_INDEX = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
_MAX_PODS_IN_CONFIG = 1000
"""Linux refuses to start a program with a variable above 128 KiB."""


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
        command, args = self.command, self.args
        for role in filter(None, roles):
            group = group.with_role(role)
            if role.command is not None:
                command, args = role.command, ()
            args = args if role.args is None else role.args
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
            for index in role.overrides if role else ():
                if index >= count:
                    yield Problem(
                        f"{name}.overrides.{index}", f"indices run from 0 to {count - 1}", self.sizes
                    )
        groups, manifest = self.groups(), self.manifest
        if manifest and groups[0].role != "scheduler" and sum(group.replicas for group in groups) > 1:
            text = "is required for more than one pod"
            yield Problem("manifest.spec.mxReplicaSpecs.Scheduler", text, self.sizes)
        if not manifest and (idle := dict.fromkeys(group.role for group in groups if not group.program)):
            text = f"is required, since {' and '.join(idle)} have none"
            yield Problem("command", text, ("command", *self.roles))
        if self.backoff_limit not in (0, manifest and manifest.retries):
            yield Problem("backoff_limit", "MXNet cannot take back a failed role; use the task's retries")


class MXNet(Framework):
    name = "mxnet"
    spec = MXNetSpec
    container = "mxnet"
    lead = "scheduler"
    success_roles = ("scheduler", "worker")
    can_retry_pods = False
    peer_names = "DMLC_PS_ROOT_URI or MX_CONFIG"

    def configure(self, context: RenderContext, all_pods: Sequence[Pods], network: Network) -> list[Manifest]:
        for pods in all_pods:
            group, name = pods.group, _index_variable(pods.group)
            pods.set_env({"AIRFLOW_MPI_NP": str(context.pod_counts["worker"])})
            # A Job counts from 0, and Kubernetes cannot add.
            shift = ("sh", "-c", f'export {name}="$$(({name} + {group.first_index}))"; exec "$@"', "sh")
            wrapper.wrap(
                pods, "lead", group.program, shift if group.first_index and group.replicas > 1 else ()
            )
        # A pod that has ended is listed no more, and these end each by itself.
        listing = dns.settings(context, all_pods, patience=10) if network.lists_pods else {}
        return [wrapper.config_map(context, all_pods, listing, {})]

    def configure_native(self, context: RenderContext, all_pods: Sequence[Pods]) -> None:
        scheduler, counts = all_pods[0], context.pod_counts
        scheduler.spec["hostname"] = f"{context.root_name}-0"
        common = {
            "DMLC_PS_ROOT_URI": f"{scheduler.spec['hostname']}.{context.domain}",
            "DMLC_PS_ROOT_PORT": str(_port(scheduler)),
            "DMLC_NUM_SERVER": str(counts["server"]),
            "DMLC_NUM_WORKER": str(counts["worker"]),
            "DMLC_USE_KUBERNETES": "1",
        }
        cluster = _cluster(context, all_pods) if counts.total() <= _MAX_PODS_IN_CONFIG else None
        for pods in all_pods:
            pods.set_env(common | {"DMLC_ROLE": pods.group.role})
            _set_index(pods, cluster)

    def run_locally(self, spec: MXNetSpec, machine: Machine) -> None:
        common = {
            "DMLC_NUM_WORKER": str(spec.workers),
            "DMLC_NUM_SERVER": str(spec.servers),
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_PS_ROOT_PORT": str(machine.free_port()),
            "DMLC_NODE_HOST": "127.0.0.1",
            "AIRFLOW_MPI_NP": str(spec.workers),
        }
        for group in spec.groups():
            for index in range(group.first_index, group.first_index + group.replicas):
                own = {} if group.role == "scheduler" else {_index_variable(group): str(index)}
                machine.run(group, index, common | {"DMLC_ROLE": group.role} | own)


def _index_variable(group: Group) -> str:
    return f"DMLC_{group.role.upper()}_ID"


def _port(pods: Pods) -> int:
    return pods.port(_PORT_NAME, _DEFAULT_PORT)


def _cluster(context: RenderContext, all_pods: Sequence[Pods]) -> str | None:
    """The part of ``MX_CONFIG`` that all pods share. It is MXJob's, so a job with overrides has none."""
    if len({pods.group.role for pods in all_pods}) < len(all_pods):
        return None
    addresses = {
        pods.group.role: [
            {"url": f"{context.name}-{pods.group.name}-{index}", "port": _port(pods)}
            for index in range(pods.group.replicas)
        ]
        for pods in all_pods
    }
    labels = {pods.group.role: pods.annotations.get("tuner-server-key", "") for pods in all_pods}
    return json.dumps({"cluster": addresses, "labels": labels}, separators=(",", ":"))


def _set_index(pods: Pods, cluster: str | None) -> None:
    """Tell each pod its index within its role."""
    group, index = pods.group, "0"
    if group.role != "scheduler":
        pods.set_env({_index_variable(group): str(group.first_index) if group.replicas == 1 else _INDEX})
        index = f"$({_index_variable(group)})"
    if cluster:
        config = f'{cluster[:-1]},"task":{{"type":"{group.role}","index":{index}}}}}'
        pods.main["env"] = merged(pods.main["env"], [{"name": "MX_CONFIG", "value": config}])
