"""A job's pods, and when a watch saw each of them begin and end."""

import json
import time
from dataclasses import dataclass

from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.resources import PODS, Json
from benchmarks.healing.placement import PLACEHOLDER, REPLICA_INDEX

_WATCH_SECONDS = 3600
"""Longer than any job of the benchmark lives."""


@dataclass
class Pod:
    manifest: Json
    created_at: float
    running_at: float | None = None
    ended_at: float | None = None

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def node(self) -> str:
        return str(self.manifest["spec"].get("nodeName"))

    @property
    def is_lead(self) -> bool:
        labels = self.manifest["metadata"]["labels"]
        if labels.get("training.kubeflow.org/operator-name") == "pytorchjob-controller":
            return bool(labels[REPLICA_INDEX] == "0")
        return labels[tracking.ROLE] in ("launcher", "master")

    @property
    def is_pending(self) -> bool:
        return self.running_at is None and not self._is_leaving()

    @property
    def is_running(self) -> bool:
        return self.running_at is not None and not self._is_leaving()

    @property
    def container_restarts(self) -> int:
        return sum(each["restartCount"] for each in self.manifest["status"].get("containerStatuses", ()))

    def _is_leaving(self) -> bool:
        return self.ended_at is not None or "deletionTimestamp" in self.manifest["metadata"]


class JobPods:
    def __init__(self) -> None:
        self._by_uid: dict[str, Pod] = {}

    @property
    def all(self) -> list[Pod]:
        """Every pod that there has been, the oldest first."""
        return list(self._by_uid.values())

    def has_pending(self) -> bool:
        return any(pod.is_pending for pod in self.all)

    def newest_running(self, *, lead: bool) -> Pod | None:
        running = [pod for pod in self.all if pod.is_running and pod.is_lead == lead]
        return running[-1] if running else None

    async def watch(self, admin: Client, namespace: str) -> None:
        """Keep up with the pods until this is cancelled."""
        params = {
            "watch": "true",
            "labelSelector": f"{tracking.ROLE},!{PLACEHOLDER}",
            "timeoutSeconds": str(_WATCH_SECONDS),
            # The namespace is new, so any version will do. A busy server may fail to find the latest.
            "resourceVersion": "0",
        }
        path = PODS.path(namespace)
        async with admin.http.open("GET", path, "watch pods", params, silence=_WATCH_SECONDS) as response:
            unfinished = b""
            async for chunk in response.content.iter_any():
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for line in lines:
                    self._record(json.loads(line))

    def _record(self, event: Json) -> None:
        now = time.time()
        manifest = event["object"]
        if event["type"] == "ERROR":
            raise RuntimeError(f"The watch of pods has failed: {manifest['message']}")
        pod = self._by_uid.setdefault(manifest["metadata"]["uid"], Pod(manifest, now))
        pod.manifest = manifest
        phase = manifest["status"].get("phase")
        if pod.running_at is None and phase == "Running":
            pod.running_at = now
        has_ended = event["type"] == "DELETED" or phase in ("Succeeded", "Failed")
        if pod.ended_at is None and has_ended:
            pod.ended_at = now
