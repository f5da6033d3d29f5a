"""What a pod finds in its file system: mounts, shared memory, files, code and checkpoints."""

import base64
from copy import deepcopy

from airflow_mpi_provider.kubernetes.render import checkpoints, code, wrapper
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods, merged, mount_options

SHARED_MEMORY_VOLUME = "airflow-mpi-shm"
_FILES = "files"
_SHARED_MEMORY = "/dev/shm"
_REQUIREMENTS = "/etc/airflow-mpi-requirements.txt"


def attach_given(context: RenderContext, pods: Pods) -> None:
    pod = pods.group.pod
    if pod.volumes:
        pods.spec["volumes"] = merged(pods.spec.get("volumes"), deepcopy(pod.volumes))
    if pod.volume_mounts:
        mounts = deepcopy(pod.volume_mounts)
        pods.main["volumeMounts"] = merged(pods.main.get("volumeMounts"), mounts, "mountPath")
    for path, mount in pods.group.mounts.items():
        pods.mount(pods.volume_for(mount), path, **mount_options(mount))
    if pod.shm_size:
        _attach_shared_memory(pods, {"sizeLimit": pod.shm_size})
    _attach_files(context, pods)


def attach_ours(context: RenderContext, pods: Pods) -> None:
    """Our scripts, what they fetch, and a ``/dev/shm`` that only the pod's memory bounds."""
    # Arena's gpu_topology, whose meaning this keeps, goes without.
    if not (pods.group.pod.gpu_topology or pods.has_mount_within(_SHARED_MEMORY)):
        _attach_shared_memory(pods, {})
    wrapper.attach(context, pods)
    if context.spec.code:
        code.attach(context, pods, context.spec.code)
    if context.spec.checkpoints and pods.group.hosts_ranks:
        checkpoints.attach(context, pods, context.spec.checkpoints)
    # A launcher that only runs our mpirun line imports nothing.
    if context.spec.requirements and (pods.group.slots or pods.group.program or pods.group.line):
        pods.add_volume("airflow-mpi-requirements", {"secret": {"secretName": f"{context.name}-{_FILES}"}})
        pods.mount("airflow-mpi-requirements", _REQUIREMENTS, subPath="requirements.txt", readOnly=True)
        pods.set_env({"AIRFLOW_MPI_REQUIREMENTS": _REQUIREMENTS})


def secrets(context: RenderContext) -> list[Manifest]:
    """The Secret that carries ``files`` and ``requirements``, if there are any."""
    spec = context.spec
    contents = {f"file-{number}": file.content for number, file in enumerate(spec.files.values())}
    if spec.requirements:
        contents["requirements.txt"] = "\n".join(spec.requirements).encode()
    data = {key: base64.b64encode(content).decode() for key, content in contents.items()}
    return [context.child("v1", "Secret", _FILES, immutable=True, data=data)] if data else []


def _attach_shared_memory(pods: Pods, options: Manifest) -> None:
    pods.add_volume(SHARED_MEMORY_VOLUME, {"emptyDir": {"medium": "Memory", **options}})
    pods.mount(SHARED_MEMORY_VOLUME, _SHARED_MEMORY)


def _attach_files(context: RenderContext, pods: Pods) -> None:
    items = []
    for number, (path, file) in enumerate(context.spec.files.items()):
        key = f"file-{number}"
        items.append({"key": key, "path": key, "mode": 0o555 if file.executable else 0o444})
        # One mount for each file leaves the rest of its folder visible.
        pods.mount("airflow-mpi-files", path, subPath=key, readOnly=True)
    if items:
        pods.add_volume(
            "airflow-mpi-files", {"secret": {"secretName": f"{context.name}-{_FILES}", "items": items}}
        )
