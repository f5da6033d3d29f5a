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
    *("nodeName", "nodeSelector", "tolerations", "imagePullSecrets", "securityContext"),
    *("serviceAccountName", "automountServiceAccountToken"),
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
    """Also gives the job's pods a folder on their node, where ``log_dir`` lies on none of their volumes."""
    board = context.spec.tensorboard
    if board is None:
        return []
    for pods in all_pods:
        pods.spec.setdefault("volumes", [])
        pods.main.setdefault("volumeMounts", [])
    # The pods of rank 0, which by custom writes the logs.
    writer = next((pods for pods in all_pods if pods.group.role in ("master", "worker")), all_pods[0])
    remote = "://" in board.log_dir
    folder = str(PurePosixPath(writer.main.get("workingDir", "/"), board.log_dir))
    if not remote and not _shared_mount(writer, folder):
        source = {
            "hostPath": {"path": f"{_NODE_FOLDER}/{context.attempt.job_id}", "type": "DirectoryOrCreate"}
        }
        for pods in all_pods:
            pods.add_volume("airflow-mpi-logs", source)
            pods.mount("airflow-mpi-logs", folder)
    command = [
        "tensorboard",
        "--logdir",
        board.log_dir if remote else folder,
        "--bind_all",
        f"--port={_PORT}",
    ]
    container = writer.helper("tensorboard", command, board.image) | context.small_requests
    container["ports"] = [{"containerPort": _PORT}]
    # Remote storage may need a credentials file from any of the mounts.
    mounts = container["volumeMounts"] if remote else list(filter(None, [_shared_mount(writer, folder)]))
    names = {mount["name"] for mount in mounts}
    volumes = [volume for volume in writer.spec["volumes"] if volume["name"] in names]
    pod = {key: writer.spec[key] for key in _INHERITED if key in writer.spec} | {
        "containers": [container | {"volumeMounts": mounts}],
        "volumes": volumes,
        # As the first process of its container, it may never hear a SIGTERM.
        "terminationGracePeriodSeconds": 2,
    }
    if not remote:
        pod["affinity"] = _affinity(
            context, writer.group, first_pod(context, writer.group), required="hostPath" in volumes[0]
        )
    selector = {_SELECTOR: context.name}
    labels = context.labels | selector | {"sidecar.istio.io/inject": "false"}
    deployment = {
        "selector": {"matchLabels": selector},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    return [
        context.child("apps/v1", "Deployment", "tensorboard", spec=deployment),
        context.child(
            "v1", "Service", "tensorboard", spec={"selector": selector, "ports": [{"port": _PORT}]}
        ),
    ]


def _shared_mount(pods: Pods, folder: str) -> Manifest | None:
    """The mount on which the folder lies, if another pod can see the same files there."""
    mounts: list[Manifest] = [
        each for each in pods.main.get("volumeMounts", ()) if is_within(folder, each["mountPath"])
    ]
    mount = max(mounts, key=lambda each: len(each["mountPath"]), default=None)
    lasting = {each["name"] for each in pods.spec["volumes"] if not {"emptyDir", "ephemeral"} & set(each)}
    return mount if mount and mount["name"] in lasting else None


def _affinity(
    context: RenderContext, writer: Group, first_pod: dict[str, str], *, required: bool
) -> Manifest:
    """A node's folder is only on that node, and many claims can be attached to just one."""
    labels = {tracking.JOB: context.root_name, tracking.ROLE: writer.role}
    labels |= first_pod if writer.role == "worker" else {}
    term = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
    if required:
        return {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    preferred = [{"weight": 100, "podAffinityTerm": term}]
    return {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
