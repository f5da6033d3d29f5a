"""What a pod finds in its file system: mounts, shared memory, files and code."""

import base64
from copy import deepcopy
from pathlib import PurePosixPath

from airflow_mpi_provider.job.spec.files import Code
from airflow_mpi_provider.job.spec.pod_options import Mount
from airflow_mpi_provider.kubernetes.render import wrapper
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods, is_within, merged

SHARED_MEMORY_VOLUME = "airflow-mpi-shm"
_FILES = "files"
_ARCHIVE = "code.tar.gz"
_SHARED_MEMORY = "/dev/shm"
_REQUIREMENTS = "/etc/airflow-mpi-requirements.txt"
# Where code.sh works.
_CODE_TARGET = "/run/airflow-mpi-code"
_CODE_SOURCE = "/etc/airflow-mpi-code"


def attach_given(context: RenderContext, pods: Pods) -> None:
    pod = pods.group.pod
    if pod.volumes:
        pods.spec["volumes"] = merged(pods.spec.get("volumes"), deepcopy(pod.volumes))
    if pod.volume_mounts:
        mounts = deepcopy(pod.volume_mounts)
        pods.main["volumeMounts"] = merged(pods.main.get("volumeMounts"), mounts, "mountPath")
    for path, mount in pods.group.mounts.items():
        pods.mount(_volume_for(pods, mount), path, **_options(mount))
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
        _attach_code(context, pods, context.spec.code)
    # A launcher that only runs our mpirun line imports nothing.
    if context.spec.requirements and (pods.group.slots or pods.group.program or pods.group.line):
        pods.add_volume("airflow-mpi-requirements", {"secret": {"secretName": f"{context.name}-{_FILES}"}})
        pods.mount("airflow-mpi-requirements", _REQUIREMENTS, subPath="requirements.txt", readOnly=True)
        pods.set_env({"AIRFLOW_MPI_REQUIREMENTS": _REQUIREMENTS})


def secrets(context: RenderContext) -> list[Manifest]:
    """The Secret that carries ``files``, local ``code`` and ``requirements``, if there are any."""
    spec = context.spec
    contents = {f"file-{number}": file.content for number, file in enumerate(spec.files.values())}
    if spec.code and spec.code.path:
        contents[_ARCHIVE] = spec.code.archive
    if spec.requirements:
        contents["requirements.txt"] = "\n".join(spec.requirements).encode()
    data = {key: base64.b64encode(content).decode() for key, content in contents.items()}
    return [context.child("v1", "Secret", _FILES, immutable=True, data=data)] if data else []


def _options(mount: Mount) -> Manifest:
    options = {"subPath": mount.sub_path, "readOnly": mount.read_only}
    return {key: value for key, value in options.items() if value}


def _volume_for(pods: Pods, mount: Mount) -> str:
    """One volume for each source: a pod that lists a claim twice never starts."""
    source: Manifest
    if mount.pvc:
        source = {"persistentVolumeClaim": {"claimName": mount.pvc}}
    elif mount.host_path:
        source = {"hostPath": {"path": mount.host_path}}
    elif mount.secret:
        source = {"secret": {"secretName": mount.secret}}
    else:
        source = {"configMap": {"name": mount.config_map}}
    volumes = pods.spec.get("volumes", ())
    name: str = next(
        (volume["name"] for volume in volumes if source.items() <= volume.items() and "name" in volume),
        f"airflow-mpi-mount-{len(volumes)}",
    )
    pods.add_volume(name, source)
    return name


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


def _attach_code(context: RenderContext, pods: Pods, code: Code) -> None:
    source = code.git or code.rsync or f"{_CODE_SOURCE}/{_ARCHIVE}"
    method = "git" if code.git else "rsync" if code.rsync else "tar"
    command = [wrapper.SHELL, f"{wrapper.HOME}/code.sh", method, source, code.ref or "HEAD"]
    fetcher = pods.helper("code", command, code.image)
    mounts: list[Manifest] = [{"name": "airflow-mpi-code", "mountPath": _CODE_TARGET}]
    if secret := code.secret or (code.path and f"{context.name}-{_FILES}"):
        pods.add_volume("airflow-mpi-code-source", {"secret": {"secretName": secret}})
        mounts.append({"name": "airflow-mpi-code-source", "mountPath": _CODE_SOURCE, "readOnly": True})
    # The launcher lacks the job's mounts, and the source may lie on one.
    for path, mount in context.spec.mounts.items():
        if mount and is_within(source.removeprefix("file://"), path) and path not in pods.group.mounts:
            mounts.append({"name": _volume_for(pods, mount), "mountPath": path, **_options(mount)})
    fetcher["volumeMounts"] = merged(fetcher["volumeMounts"], mounts, "mountPath")
    # Under a quota every container needs resources, and an init container's cost nothing more.
    fetcher["resources"] = pods.cpu_and_memory()
    pods.spec["initContainers"] = [fetcher, *pods.spec.get("initContainers", ())]
    pods.add_volume("airflow-mpi-code", {"emptyDir": {}})
    pods.mount("airflow-mpi-code", str(PurePosixPath(pods.main.setdefault("workingDir", "/"), "code")))
