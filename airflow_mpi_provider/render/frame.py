"""What every object of one attempt has in common: names, labels and the stored record."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from airflow_mpi_provider.render.plan import Manifest, Target
from airflow_mpi_provider.spec import tracking
from airflow_mpi_provider.spec.groups import Group
from airflow_mpi_provider.spec.jobs import JobSpec
from airflow_mpi_provider.spec.kinds import KINDS, Kind
from airflow_mpi_provider.spec.tracking import Attempt, Record

KUEUE_PREFIX = "kueue.x-k8s.io/"


@dataclass(frozen=True)
class Frame:
    spec: JobSpec
    attempt: Attempt
    target: Target
    name: str
    """The start of every object's name."""
    elastic: bool = False
    """The program finds its workers itself, and survives losing one."""

    @property
    def kind(self) -> Kind:
        return KINDS[self.spec.kind]

    @property
    def native(self) -> bool:
        return self.target.backend == "native"

    @property
    def version(self) -> str:
        """Of the Kubeflow object."""
        return self.target.api_version or self.kind.versions[0]

    @property
    def root_name(self) -> str:
        # A Job's pods are named after it, and a pod's name should tell its role.
        return f"{self.name}-{self.kind.lead}" if self.native else self.name

    @property
    def domain(self) -> str:
        """Under which the pods' host names resolve."""
        return f"{self.name}.{self.target.namespace}.svc"

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        return self.spec.groups()

    @cached_property
    def labels(self) -> dict[str, str]:
        return self.attempt.labels(self.root_name)

    @property
    def run_seconds(self) -> int | None:
        """What earlier attempts have left of ``time_limits.run``."""
        run = self.spec.limits.run
        return None if run is None else max(1, math.ceil(run - self.attempt.run_seconds))

    @property
    def start_seconds(self) -> int | None:
        """How long the job may take from its pods' creation to running, if that is bounded."""
        limits = self.spec.limits
        return None if limits.start is None else math.ceil(limits.start)

    @property
    def deadline(self) -> dict[str, int]:
        """The cluster's clock includes start-up, so it is only a backstop; lead.sh keeps the exact limit."""
        if self.run_seconds is None or self.start_seconds is None:
            return {}
        return {"activeDeadlineSeconds": self.run_seconds + self.start_seconds}

    def child(self, api_version: str, kind: str, suffix: str, **fields: object) -> Manifest:
        """An object that goes with the root. An empty suffix gives it the job's own name."""
        metadata = {
            "name": f"{self.name}-{suffix}" if suffix else self.name,
            "namespace": self.target.namespace,
            "labels": unqueued(self.spec.metadata["labels"]) | self.labels,
        }
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}

    def root_metadata(self, labels: dict[str, str], tensorboard: str | None) -> Manifest:
        own = self.spec.metadata
        record = self.record(tensorboard).model_dump_json()
        return {
            "name": self.root_name,
            "namespace": self.target.namespace,
            "labels": own["labels"] | labels | self.attempt.root_labels(self.root_name, self.spec.kind),
            "annotations": own["annotations"] | {tracking.RECORD: record, tracking.INCOMPLETE: "true"},
        }

    def record(self, tensorboard: str | None = None) -> Record:
        spec, attempt = self.spec, self.attempt
        pods: Counter[str] = Counter()
        for group in self.groups:
            pods[group.role] += group.replicas
        return Record(
            job_id=attempt.job_id,
            task=attempt.task,
            spec_hash=spec.digest(),
            attempt=attempt.number,
            restarts=attempt.restarts,
            max_restarts=spec.max_restarts if attempt.supervised else 0,
            run_seconds=attempt.run_seconds,
            clean_pod_policy=spec.clean_pod_policy,
            limits=spec.limits,
            pods=pods,
            backoff_limit=spec.backoff_limit,
            elastic=self.elastic,
            gang=spec.scheduling.gang if spec.scheduling else None,
            tensorboard=tensorboard,
            warnings=tuple(spec.warnings),
        )


def unqueued(labels: dict[str, str]) -> dict[str, str]:
    """Kueue would take any other object with its labels for a workload of its own."""
    return {key: value for key, value in labels.items() if not key.startswith(KUEUE_PREFIX)}
