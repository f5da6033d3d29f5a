"""Writing by hand the pods and statuses of a job on an API server that has no controllers."""

import time
from datetime import UTC, datetime

from airflow_mpi_provider.agent import channel
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.controllers import controller_of


def stamp(ago=0):
    return f"{datetime.fromtimestamp(time.time() - ago, UTC):%Y-%m-%dT%H:%M:%SZ}"


def condition(kind, reason="", message="", ago=0, status="True"):
    fields = {"type": kind, "status": status, "reason": reason or kind, "message": message}
    return fields | {"lastTransitionTime": stamp(ago)}


class Stage:
    def __init__(self, kube, ref):
        self.kube, self.ref = kube, ref
        self.plural = controller_of(ref).plural

    @property
    def root(self):
        return self.kube.get(self.plural, self.ref.name)

    def name(self, role, index=0):
        return f"{tracking.stem(self.ref.name)}-{role}-{index}"

    def _jobs(self):
        return self.kube.list("jobs", f"{tracking.JOB}={self.ref.name}")

    def _templates(self):
        if self.ref.backend == "native":
            return [(job["spec"]["template"], job["spec"].get("parallelism", 1)) for job in self._jobs()]
        roles = next(value for key, value in self.root["spec"].items() if key.endswith("ReplicaSpecs"))
        return [(role["template"], role["replicas"]) for role in roles.values()]

    def create_pods(self):
        made = []
        for template, count in self._templates():
            for index in range(count):
                made.append(self.name(template["metadata"]["labels"][tracking.ROLE], index))
                # With no kubelet to end it, a pod goes only if it has no grace period.
                own = {"nodeName": "node-1", "restartPolicy": "Never", "terminationGracePeriodSeconds": 0}
                self.kube.add("Pod", made[-1], metadata=template["metadata"], spec=template["spec"] | own)
        return made

    def run(self, ago=0):
        """Create all pods, running since ``ago`` seconds."""
        for name in self.create_pods():
            self.container(name, "Running", {"running": {"startedAt": stamp(ago)}})
        if self.ref.backend == "kubeflow":
            self.conditions(condition("Created", ago=ago), condition("Running", ago=ago))
        return self

    def container(self, pod, phase, state, **status):
        main = {"name": FRAMEWORKS[self.ref.kind].container, "image": "any", "imageID": "", "restartCount": 0}
        main |= {"ready": phase == "Running", "state": state}
        statuses = [main]
        if any(
            each["name"] == channel.CONTAINER for each in self.kube.get("pods", pod)["spec"]["containers"]
        ):
            ended = {"terminated": {"exitCode": 0, "startedAt": stamp(5), "finishedAt": stamp()}}
            statuses.append(
                main | {"name": channel.CONTAINER, "state": ended if "terminated" in state else state}
            )
        self.kube.patch_status("pods", pod, {"phase": phase, "containerStatuses": statuses} | status)

    def exit(self, role, code=0, index=0, reason="", message=""):
        ended = {"exitCode": code, "reason": reason, "message": message}
        ended |= {"startedAt": stamp(5), "finishedAt": stamp()}
        self.container(self.name(role, index), "Failed" if code else "Succeeded", {"terminated": ended})

    def conditions(self, *conditions):
        self.kube.patch_status(self.plural, self.ref.name, {"conditions": list(conditions)})

    def finish(self, code=0):
        """End every pod, the lead with this code, and have the job's objects say so."""
        lead = FRAMEWORKS[self.ref.kind].lead
        self.exit(lead, code)
        for pod in self.kube.list("pods", f"{tracking.JOB}={self.ref.name},{tracking.ROLE}!={lead}"):
            self.exit(pod["metadata"]["labels"][tracking.ROLE], 0, pod["metadata"]["name"].rpartition("-")[2])
        if self.ref.backend == "kubeflow":
            self.conditions(condition("Created"), condition("Failed" if code else "Succeeded"))
        for job in self._jobs():
            failed = code and job["metadata"]["name"] == self.ref.name
            kinds = ("FailureTarget", "Failed") if failed else ("SuccessCriteriaMet", "Complete")
            status = {"startTime": stamp(5), "conditions": [condition(kind) for kind in kinds]}
            self.kube.patch_status(
                "jobs", job["metadata"]["name"], status | ({} if failed else {"completionTime": stamp()})
            )

    def warn(self, reason, message):
        kind = controller_of(self.ref).kind
        subject = {"kind": kind, "name": self.ref.name, "namespace": self.ref.namespace}
        fields = {"type": "Warning", "reason": reason, "message": message, "lastTimestamp": stamp()}
        self.kube.add("Event", f"{self.ref.name}.{time.time_ns()}", involvedObject=subject, **fields)
