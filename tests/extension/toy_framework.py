"""A framework in one module: a coordinator and any number of peers, all of which run the program."""

from dataclasses import replace
from typing import Literal

from airflow_mpi_provider.frameworks.base import Framework
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.pod_options import Role
from airflow_mpi_provider.job.spec.problems import Problem
from airflow_mpi_provider.job.spec.values import Count
from airflow_mpi_provider.kubernetes.render import wrapper


class ToySpec(JobSpec):
    kind: Literal["toy"] = "toy"
    peers: Count = 2
    peer: Role | None = None

    roles = ("peer",)
    counts = ("peers",)

    def groups(self):
        coordinator = self._group("coordinator", computes=False)
        peers = replace(self._group("peer", computes=True).with_role(self.peer), replicas=self.peers)
        return tuple(replace(group, program=self.program) for group in (coordinator, peers))

    def problems(self):
        if self.peers % 2:
            yield Problem("peers", "must be even")


class Toy(Framework):
    name = "toy"
    spec = ToySpec
    container = "toy"
    lead = "coordinator"
    success_roles = ("coordinator", "peer")
    peer_names = "TOY_ROLE"

    def configure(self, context, all_pods, network):
        for pods in all_pods:
            pods.set_env({"TOY_ROLE": pods.group.role})
            wrapper.wrap(pods, "lead", pods.group.program)
        return [wrapper.config_map(context, all_pods, {}, {})]

    def run_locally(self, spec, machine):
        for group in spec.groups():
            for index in range(group.replicas):
                machine.run(group, index, {"TOY_ROLE": group.role})
