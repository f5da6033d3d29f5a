"""A framework in one module: a coordinator and any number of peers, all of which run the program."""

from dataclasses import replace
from typing import Literal

from airflow_mpi_provider.frameworks.base import Framework
from airflow_mpi_provider.job.launch_plan import LaunchPlan, RolePlan, Start
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.pod_options import Role
from airflow_mpi_provider.job.spec.problems import Problem
from airflow_mpi_provider.job.spec.values import Count


class ToySpec(JobSpec):
    kind: Literal["toy"] = "toy"
    peers: Count = 2
    peer: Role | None = None

    roles = ("peer",)
    counts = ("peers",)

    def groups(self):
        coordinator = self._group("coordinator", computes=False)
        peers = replace(self._group("peer", computes=True).with_role(self.peer), replicas=self.peers)
        return coordinator, peers

    def problems(self):
        if self.peers % 2:
            yield Problem("peers", "must be even")


def launch_plan(spec, site):
    variables = {"TOY_COORDINATOR": "{lead_host}", "TOY_INDEX": "{index}"}
    return LaunchPlan(
        {
            group.name: RolePlan(Start.PER_POD, spec.program, variables=variables | {"TOY_ROLE": group.role})
            for group in spec.groups()
        }
    )


TOY = Framework(
    name="toy",
    spec=ToySpec,
    launch_plan=launch_plan,
    container="toy",
    lead="coordinator",
    peer_names="TOY_COORDINATOR",
)
