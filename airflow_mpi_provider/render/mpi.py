"""MPI jobs: plain Jobs, or an MPIJob of version v2beta1 or v1."""

from collections.abc import Sequence

from airflow_mpi_provider.render import kubeflow, launch, native
from airflow_mpi_provider.render.frame import Frame
from airflow_mpi_provider.render.plan import Manifest
from airflow_mpi_provider.render.pods import Pods
from airflow_mpi_provider.spec.jobs import JobSpec, MPISpec, Ssh

_V1_EXEC = launch.Exec("/opt/kube/kubectl")


def obstacle(spec: JobSpec, version: str) -> str | None:
    assert isinstance(spec, MPISpec)
    if version != "v1":
        return None
    if spec.mpi_implementation != "OpenMPI":
        return 'version v1 writes its hostfile for Open MPI only. Use backend="native".'
    if spec.ssh:
        return 'version v1 reaches workers with kubectl, not SSH. Drop ssh, or use backend="native".'
    if spec.backoff_limit:
        return 'version v1 never starts a second launcher pod. Drop backoff_limit, or use backend="native".'
    return None


def objects(frame: Frame, all_pods: Sequence[Pods]) -> tuple[Manifest, list[Manifest]]:
    spec, (launcher, *workers) = frame.spec, all_pods
    assert isinstance(spec, MPISpec)
    v1 = not frame.native and frame.version == "v1"
    children = launch.wire(frame, all_pods, _V1_EXEC if v1 else None, own_hostfile=frame.native)
    if frame.native or v1:
        for pods in all_pods:
            pods.set_env({"K_MPI_JOB_ROLE": pods.group.role})
    if frame.native:
        if not launcher.group.slots and not _has_gpus(launcher):
            # CUDA images ask for all of the node's GPUs, and get them unless the pod has some of its own.
            launcher.default_env({"NVIDIA_VISIBLE_DEVICES": "", "NVIDIA_DRIVER_CAPABILITIES": ""})
        root, jobs = native.objects(frame, all_pods)
        return root, children + jobs

    # All would also take the pods that have failed, with the logs and states that say why.
    policy = kubeflow.run_policy(frame, "None" if spec.clean_pod_policy == "None" else "Running")
    fields: Manifest = {"slotsPerWorker": max(pods.group.slots for pods in all_pods), "runPolicy": policy}
    if v1:
        launcher.spec["automountServiceAccountToken"] = True
        fields["mainContainer"] = all_pods[-1].main["name"]
    else:
        policy["backoffLimit"] = spec.backoff_limit
        fields["mpiImplementation"] = spec.mpi_implementation
        if home := (spec.ssh or Ssh()).home:
            fields["sshAuthMountPath"] = home
        for pods in workers:
            _share_hostfile(frame, pods)
        if launcher.group.slots:
            fields["runLauncherAsWorker"] = True
    fields["mpiReplicaSpecs"] = kubeflow.replica_specs((launcher, *workers))
    return kubeflow.job(frame, fields), children


def _share_hostfile(frame: Frame, pods: Pods) -> None:
    """mpi-operator mounts it on the launcher alone, but ranks are told of it too."""
    folder, _, file = launch.HOSTFILE.rpartition("/")
    if not pods.has_mount_within(folder):
        source = {"name": f"{frame.name}-config", "items": [{"key": file, "path": file}]}
        pods.add_volume("airflow-mpi-hostfile", {"configMap": source})
        pods.mount("airflow-mpi-hostfile", folder)


def _has_gpus(pods: Pods) -> bool:
    return any("gpu" in name for name in pods.main.get("resources", {}).get("limits", {}))
