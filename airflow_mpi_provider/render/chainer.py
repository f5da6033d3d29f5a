"""Chainer jobs: plain Jobs, or a ChainerJob."""

from collections.abc import Sequence

from airflow_mpi_provider.render import kubeflow, launch, native
from airflow_mpi_provider.render.frame import Frame
from airflow_mpi_provider.render.plan import Manifest
from airflow_mpi_provider.render.pods import Pods
from airflow_mpi_provider.spec.jobs import ChainerSpec, JobSpec

_ASSETS = "/kubeflow/chainer-operator"
_EXEC = launch.Exec(f"{_ASSETS}/kube/kubectl", f"{_ASSETS}/generated/hostfile", restarts_workers=True)
_NAME_AND_SET = 41
"""Characters that a StatefulSet's revision label leaves for the names of the job and a worker set."""


def longest_name(spec: JobSpec) -> int:
    """Of a ChainerJob."""
    assert isinstance(spec, ChainerSpec)
    return _NAME_AND_SET - max(map(len, spec.worker_sets), default=0)


def obstacle(spec: JobSpec, version: str) -> str | None:
    assert isinstance(spec, ChainerSpec)
    if spec.ssh:
        return 'it reaches workers with kubectl, not SSH. Drop ssh, or use backend="native".'
    if spec.groups()[0].pod.service_account_name:
        return 'its controller replaces the master\'s service account. Drop that, or use backend="native".'
    return None


def objects(frame: Frame, all_pods: Sequence[Pods]) -> tuple[Manifest, list[Manifest]]:
    if frame.native:
        children = launch.wire(frame, all_pods, own_hostfile=True)
        root, jobs = native.objects(frame, all_pods)
        return root, children + jobs

    master, *workers = all_pods
    # For a single node the controller supplies neither kubectl nor a hostfile.
    children = launch.wire(frame, all_pods, _EXEC if workers else None, own_hostfile=not workers)
    master.spec["automountServiceAccountToken"] = True
    for pods in workers:
        # They become StatefulSets, which accept no policy but their default.
        del pods.spec["restartPolicy"]
    spec: Manifest = {
        "backend": "mpi",
        "master": {"backoffLimit": frame.spec.backoff_limit, **frame.deadline, **_role(master)},
    }
    if workers:
        spec["workerSets"] = {
            pods.group.name.removeprefix("worker-"): {"replicas": pods.group.replicas, **_role(pods)}
            for pods in workers
        }
    return kubeflow.job(frame, spec), children


def _role(pods: Pods) -> Manifest:
    return {"mpiConfig": {"slots": pods.group.slots}, "template": pods.template}
