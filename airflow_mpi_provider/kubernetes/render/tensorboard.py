"""A TensorBoard beside the job. Its pod has no role, so it is neither judged nor cleaned with the others."""

from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods, is_within

_PORT = 6006
_SELECTOR = "airflow-mpi/tensorboard"
_NODE_FOLDER = "/var/lib/airflow-mpi/logs"
_INHERITED = (
    "nodeName",
    "nodeSelector",
    "tolerations",
    "imagePullSecrets",
    "securityContext",
    "serviceAccountName",
    "automountServiceAccountToken",
)


def advice(context: RenderContext) -> str | None:
    if context.spec.tensorboard is None:
        return None
    forward = f"kubectl -n {context.namespace} port-forward service/{context.name}-tensorboard {_PORT}"
    return f"TensorBoard: run `{forward}` and open http://localhost:{_PORT}."


def objects(
    context: RenderContext,
    all_pods: Sequence[Pods],
    first_pod: Callable[[RenderContext, Group], dict[str, str]],
) -> list[Manifest]:
    """TensorBoard's Deployment and Service.

    If ``log_dir`` is on none of the job's volumes, this also mounts a folder of the node in the job's pods.
    """
    board = context.spec.tensorboard
    if board is None:
        return []
    for pods in all_pods:
        pods.spec.setdefault("volumes", [])
        pods.main.setdefault("volumeMounts", [])
    writer = _log_writer(all_pods)
    if "://" in board.log_dir:
        # Remote storage may need a credentials file from any of the mounts.
        pod = _pod_spec(context, writer, board.log_dir, board.image, writer.main["volumeMounts"])
    else:
        folder = str(PurePosixPath(writer.main.get("workingDir", "/"), board.log_dir))
        if not _shared_mount(writer, folder):
            _mount_node_folder(context, all_pods, folder)
        mount = _shared_mount(writer, folder)
        pod = _pod_spec(context, writer, folder, board.image, [mount] if mount else [])
        is_on_node = "hostPath" in pod["volumes"][0]
        pod["affinity"] = _affinity(
            context, writer.group, first_pod(context, writer.group), required=is_on_node
        )
    selector = {_SELECTOR: context.name}
    labels = context.labels | selector | {"sidecar.istio.io/inject": "false"}
    deployment = {
        "selector": {"matchLabels": selector},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    service = {"selector": selector, "ports": [{"port": _PORT}]}
    return [
        context.child("apps/v1", "Deployment", "tensorboard", spec=deployment),
        context.child("v1", "Service", "tensorboard", spec=service),
    ]


def _log_writer(all_pods: Sequence[Pods]) -> Pods:
    """The pods that include rank 0, which by convention writes the logs."""
    for pods in all_pods:
        if pods.group.role in ("master", "worker"):
            return pods
    return all_pods[0]


def _mount_node_folder(context: RenderContext, all_pods: Sequence[Pods], folder: str) -> None:
    source = {"hostPath": {"path": f"{_NODE_FOLDER}/{context.attempt.job_id}", "type": "DirectoryOrCreate"}}
    for pods in all_pods:
        pods.add_volume("airflow-mpi-logs", source)
        pods.mount("airflow-mpi-logs", folder)


def _pod_spec(
    context: RenderContext, writer: Pods, log_dir: str, image: str | None, mounts: list[Manifest]
) -> Manifest:
    command = ["tensorboard", "--logdir", log_dir, "--bind_all", f"--port={_PORT}"]
    container = writer.helper("tensorboard", command, image) | context.small_requests
    container["ports"] = [{"containerPort": _PORT}]
    container["volumeMounts"] = mounts
    mounted = {mount["name"] for mount in mounts}
    pod = {key: writer.spec[key] for key in _INHERITED if key in writer.spec}
    pod["containers"] = [container]
    pod["volumes"] = [volume for volume in writer.spec["volumes"] if volume["name"] in mounted]
    # TensorBoard is the first process of its container, so it may ignore SIGTERM.
    pod["terminationGracePeriodSeconds"] = 2
    return pod


def _shared_mount(pods: Pods, folder: str) -> Manifest | None:
    """The mount on which the folder lies, if another pod can see the same files there."""
    mounts: list[Manifest] = [
        each for each in pods.main.get("volumeMounts", ()) if is_within(folder, each["mountPath"])
    ]
    mount = max(mounts, key=lambda each: len(each["mountPath"]), default=None)
    if mount is None:
        return None
    for volume in pods.spec["volumes"]:
        belongs_to_one_pod = "emptyDir" in volume or "ephemeral" in volume
        if volume["name"] == mount["name"] and not belongs_to_one_pod:
            return mount
    return None


def _affinity(
    context: RenderContext, writer: Group, first_pod: dict[str, str], *, required: bool
) -> Manifest:
    """Place TensorBoard on the node of the pod that writes the logs.

    A node's folder exists only on that node, and many volumes can be attached to only one node at a time.
    """
    labels = {tracking.JOB: context.root_name, tracking.ROLE: writer.role}
    if writer.role == "worker":
        labels.update(first_pod)
    term = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
    if required:
        return {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    preferred = [{"weight": 100, "podAffinityTerm": term}]
    return {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
