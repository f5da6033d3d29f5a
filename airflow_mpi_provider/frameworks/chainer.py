"""ChainerMN: a master that runs mpirun and computes too, and any number of differing worker sets."""

from collections.abc import Iterator, Set
from dataclasses import replace
from typing import Annotated, Any, Literal

from airflow_mpi_provider.frameworks.base import Framework, mpirun_plan
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import MpirunSpec
from airflow_mpi_provider.job.spec.pod_options import ProgramRole, Role
from airflow_mpi_provider.job.spec.problems import Problem, invalid
from airflow_mpi_provider.job.spec.values import Count, DnsLabel, ParsedLiteral, matching, parse_literal

SetName = Annotated[DnsLabel, matching(".*", 14, "a shorter name, since it becomes part of host names")]


class Master(ProgramRole):
    slots: Count | None = None


class WorkerSet(Role):
    replicas: Count = 1
    slots: Count | None = None


class ChainerSpec(MpirunSpec):
    kind: Literal["chainer"] = "chainer"
    master: Master | None = None
    worker_sets: Annotated[dict[SetName, WorkerSet], ParsedLiteral] = {}

    roles = ("master",)
    counts = role_sets = ("worker_sets",)

    def groups(self) -> tuple[Group, ...]:
        master = self._group("master", computes=True).with_role(self.master)
        worker = self._group("worker", computes=True)
        sets = [
            (replace(worker.with_role(role), name=f"worker-{name}", replicas=role.replicas), [role])
            for name, role in self.worker_sets.items()
        ]
        groups = self._on_templates((replace(master, program=self.launch_line), [self.master]), *sets)
        slots = [
            self.master.slots if self.master else None,
            *(role.slots for role in self.worker_sets.values()),
        ]
        return tuple(group.with_slots(count) for group, count in zip(groups, slots, strict=True))

    @classmethod
    def over_manifest(cls, own: dict[str, Any], stated: dict[str, Any], present: Set[str]) -> dict[str, Any]:
        """Sets merge by name, since replacing them whole would lose their templates."""
        own = dict(own)
        named = parse_literal(own.get("worker_sets", {}))
        workers = own.pop("workers", None)
        if found := list(_without_template(named, workers, stated["worker_sets"])):
            raise invalid(found)
        if not isinstance(named, dict):
            return own
        sets = {}
        resized = {} if workers is None else {"replicas": workers}
        for name, fields in stated["worker_sets"].items():
            if (role := parse_literal(named.get(name, {}))) is not None:
                sets[name] = fields | resized | role if isinstance(role, dict) else role
        return own | {"worker_sets": sets}


def _without_template(named: Any, workers: Any, sets: dict[str, Any]) -> Iterator[Problem]:
    unknown = [name for name in named if name not in sets] if isinstance(named, dict) else []
    for name in unknown:
        yield Problem(f"worker_sets.{name}", "the manifest has no worker set of this name")
    if workers is not None and len(sets) != 1:
        yield Problem("workers", "needs exactly one worker set; give worker_sets={name: {replicas: …}}")


CHAINER = Framework(
    name="chainer",
    spec=ChainerSpec,
    launch_plan=mpirun_plan,
    container="chainer",
    lead="master",
    peer_names="the hostfile that mpirun gets",
    can_retry_pods=True,
)
