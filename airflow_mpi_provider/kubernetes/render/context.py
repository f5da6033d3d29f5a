"""What every object of one attempt has in common: names, labels and the stored record."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.tracking import Attempt, Record
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.secret_texts import SecretTexts

KUEUE_PREFIX = "kueue.x-k8s.io/"


@dataclass(frozen=True)
class RenderContext:
    spec: JobSpec
    attempt: Attempt
    namespace: str
    name: str
    """The start of every object's name."""
    root_name: str
    groups: tuple[Group, ...]
    queue: str | None = None
    """The Kueue LocalQueue that admits the job."""
    container_minimum: Mapping[str, str] | None = None
    """The least resources that the namespace's LimitRanges allow a container. None if it has none."""
    has_success_policy: bool = True
    """The cluster's Jobs know ``successPolicy``."""

    @property
    def small_requests(self) -> Manifest:
        """For a container without resources. A node that holds only such pods looks empty to autoscalers."""
        if self.queue or self.container_minimum is not None:
            return {}  # A queue would count them, and a LimitRange could refuse them.
        return {"resources": {"requests": {"cpu": "10m", "memory": "64Mi"}}}

    @property
    def domain(self) -> str:
        """Under which the pods' host names resolve."""
        return f"{self.name}.{self.namespace}.svc"

    def replica_type(self, group: Group) -> str:
        """What the job's manifest calls the group's role. Without a Master, the lead is a worker there."""
        manifest = self.spec.manifest
        return manifest.replica_set(group).name if manifest else group.role

    def host_name(self, group: Group, index: int) -> str:
        """What Kubeflow's controllers call the pod with this index in the group's role."""
        return f"{self.name}-{self.replica_type(group)}-{index}"

    @cached_property
    def secrets(self) -> SecretTexts:
        return SecretTexts(f"{self.name}-env", self.attempt)

    @cached_property
    def training_id(self) -> str:
        return self.spec.training_id(self.attempt)

    @cached_property
    def labels(self) -> dict[str, str]:
        return self.attempt.labels(self.root_name)

    @cached_property
    def pod_counts(self) -> Counter[str]:
        return Counter(group.role for group in self.groups for _ in range(group.replicas))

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
        """The cluster's clock includes start-up, so it is only a backstop; the lead keeps the exact limit."""
        if self.run_seconds is None or self.start_seconds is None:
            return {}
        return {"activeDeadlineSeconds": self.run_seconds + self.start_seconds}

    def child(self, api_version: str, kind: str, suffix: str, **fields: object) -> Manifest:
        """An object that goes with the root. An empty suffix gives it the job's own name."""
        metadata = {
            "name": f"{self.name}-{suffix}" if suffix else self.name,
            "namespace": self.namespace,
            "labels": without_kueue_labels(self.spec.metadata["labels"]) | self.labels,
        }
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}

    def network_policies(self) -> list[Manifest]:
        """If asked, let only the job's pods connect to each other. MPI picks its ports at random.

        A policy cannot say "pods with the same label as mine", so each job needs its own.
        """
        # TensorBoard has no role, and is there to be visited.
        has_role = {"key": tracking.ROLE, "operator": "Exists"}
        pods = {"matchLabels": {tracking.JOB: self.root_name}, "matchExpressions": [has_role]}
        spec = {
            "podSelector": pods,
            "policyTypes": ["Ingress"],
            "ingress": [{"from": [{"podSelector": pods}]}],
        }
        metadata = {"name": self.root_name, "namespace": self.namespace, "labels": self.labels}
        policy = self.child("networking.k8s.io/v1", "NetworkPolicy", "", spec=spec, metadata=metadata)
        return [policy] if self.spec.network_policy else []

    def root_metadata(self, labels: dict[str, str], record: Record) -> Manifest:
        """A manifest's own labels and annotations, unlike the parameters', stay off the pods."""
        spec = self.spec
        ours = {
            "labels": labels | self.attempt.root_labels(self.root_name, spec.kind),
            "annotations": {tracking.RECORD: record.model_dump_json(), tracking.INCOMPLETE: "true"},
        }
        metadata: Manifest = {"name": self.root_name, "namespace": self.namespace}
        for key, entries in ours.items():
            written = spec.manifest.job["metadata"].get(key, {}) if spec.manifest else {}
            kept = {name: text for name, text in written.items() if name not in getattr(spec, key)}
            metadata[key] = kept | spec.metadata[key] | entries
        return metadata


def without_kueue_labels(labels: dict[str, str]) -> dict[str, str]:
    """Kueue would take any other object with its labels for a workload of its own."""
    return {key: value for key, value in labels.items() if not key.startswith(KUEUE_PREFIX)}
