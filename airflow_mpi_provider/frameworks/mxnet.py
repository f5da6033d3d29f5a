"""MXNet: a scheduler, parameter servers and workers, each of which runs the program itself."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import Field

from airflow_mpi_provider.frameworks.base import Framework, Machine, Network
from airflow_mpi_provider.job.spec.command_line import argv
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec, Replicas
from airflow_mpi_provider.job.spec.pod_options import ProgramRole
from airflow_mpi_provider.job.spec.problems import Problem
from airflow_mpi_provider.job.spec.values import Count, ParsedLiteral, Whole
from airflow_mpi_provider.kubernetes.render import dns, wrapper
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods, env_entries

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
            needs_shift = group.first_index and group.replicas > 1 and not group.separate_jobs
            wrapper.wrap(pods, "lead", group.program, shift if needs_shift else ())
        listing = dns.peer_settings(context, all_pods) if network.lists_pods else {}
        return [wrapper.config_map(context, all_pods, listing, {})]

    def configure_native(self, context: RenderContext, all_pods: Sequence[Pods]) -> None:
        lead = all_pods[0]
        address = context.host_name(lead.group, 0)
        if context.spec.manifest is None:
            # Only a manifest's pods have Services of their own.
            lead.spec["hostname"] = address
            address = f"{address}.{context.domain}"
        has_scheduler = lead.group.role == "scheduler"
        common = {
            "DMLC_PS_ROOT_URI": address if has_scheduler else "",
            "DMLC_PS_ROOT_PORT": str(_port(lead)) if has_scheduler else "0",
            "DMLC_NUM_SERVER": str(context.pod_counts["server"]),
            "DMLC_NUM_WORKER": str(context.pod_counts["worker"]),
            "DMLC_USE_KUBERNETES": "1",
        }
        cluster = _cluster(context, all_pods)
        for pods in all_pods:
            _set_variables(pods, common, cluster)
            pods.declare_port(_PORT_NAME, _DEFAULT_PORT)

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
            for index in group.indexes:
                own = {} if group.role == "scheduler" else {_index_variable(group): str(index)}
                machine.run(group, index, common | {"DMLC_ROLE": group.role} | own)


def _index_variable(group: Group) -> str:
    return f"DMLC_{group.role.upper()}_ID"


def _port(pods: Pods) -> int:
    return pods.port(_PORT_NAME, _DEFAULT_PORT)


def _cluster(context: RenderContext, all_pods: Sequence[Pods]) -> str | None:
    """The part of ``MX_CONFIG`` that all pods share, if their host names are the ones that MXJob gives."""
    manifest = context.spec.manifest
    has_overrides = len({pods.group.role for pods in all_pods}) < len(all_pods)
    if (has_overrides and not manifest) or context.pod_counts.total() > _MAX_PODS_IN_CONFIG:
        return None
    # The controller also lists a role that has no replicas.
    roles = sorted(each.name for each in manifest.replica_sets) if manifest else sorted(context.pod_counts)
    addresses: dict[str, list[Manifest]] = {role: [] for role in roles}
    labels = dict.fromkeys(roles, "")
    for pods in all_pods:
        labels[pods.group.role] = pods.annotations.get("tuner-server-key", "")
        for index in pods.group.indexes:
            address = {"url": context.host_name(pods.group, index), "port": _port(pods)}
            addresses[pods.group.role].append(address)
    return json.dumps({"cluster": addresses, "labels": labels}, separators=(",", ":"))


def _set_variables(pods: Pods, common: dict[str, str], cluster: str | None) -> None:
    group = pods.group
    index: str | Manifest = str(group.first_index) if group.replicas == 1 else _INDEX
    variables: dict[str, str | Manifest] = {**common, "DMLC_ROLE": group.role}
    if group.role == "worker":
        variables[_index_variable(group)] = index
    elif group.role == "server":
        pods.default_env({_index_variable(group): index})  # MXJob does not set this one.
    entries = env_entries(variables)
    if cluster:
        if not isinstance(index, str):
            holder = "DMLC_WORKER_ID" if group.role == "worker" else "AIRFLOW_MPI_INDEX"
            entries = env_entries(variables | {holder: index})
            index = f"$({holder})"
        config = f'{cluster[:-1]},"task":{{"type":"{group.role}","index":{index}}}}}'
        entries.append({"name": "MX_CONFIG", "value": config})
    pods.append_env(entries, sidecars=True)
