"""The folders of ``checkpoints`` in the pods that host ranks."""

from airflow_mpi_provider.job.spec.checkpoints import OWN_PATH, PREVIOUS_PATH, Checkpoints
from airflow_mpi_provider.job.spec.pod_options import Mount
from airflow_mpi_provider.job.stored.tracking import Folder
from airflow_mpi_provider.kubernetes.render import wrapper
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.pods import Pods

TRAINING_FOLDER = f"{wrapper.RUN}-training"
"""Where the agent has the parent of ``/checkpoints``."""
_WHOLE_VOLUME = f"{wrapper.RUN}-volume"
"""Where volume.sh works."""
_NO_PREVIOUS = "airflow-mpi-previous"


def attach(context: RenderContext, pods: Pods, checkpoints: Checkpoints) -> None:
    folder = context.spec.checkpoints_folder(context.attempt)
    assert folder is not None
    volume = _volume(pods, folder)
    _add_folder_maker(pods, volume, folder, context.attempt.previous)
    pods.mount(volume, TRAINING_FOLDER, subPath=folder.parent.sub_path)
    pods.mount(volume, OWN_PATH, subPath=folder.sub_path)
    if checkpoints.previous:
        _attach_previous(pods, context.attempt.previous)
    pods.set_env(checkpoints.variables)


def _attach_previous(pods: Pods, previous: Folder | None) -> None:
    if previous:
        pods.mount(_volume(pods, previous), PREVIOUS_PATH, subPath=previous.sub_path, readOnly=True)
    else:
        pods.add_volume(_NO_PREVIOUS, {"emptyDir": {}})
        pods.mount(_NO_PREVIOUS, PREVIOUS_PATH, readOnly=True)


def _add_folder_maker(pods: Pods, volume: str, folder: Folder, previous: Folder | None) -> None:
    """It runs first, since the kubelet makes the folder itself for any container that mounts it."""
    command = [wrapper.SHELL, f"{wrapper.HOME}/volume.sh", folder.source, folder.sub_path]
    if previous and previous.host_path and previous.host_path == folder.host_path:
        # The last run may have been on another node, and this one would then train from nothing.
        command.append(previous.sub_path)
    maker = pods.helper("airflow-mpi-checkpoints", command)
    scripts = [each for each in maker["volumeMounts"] if each["mountPath"] in (wrapper.HOME, wrapper.RUN)]
    maker["volumeMounts"] = [*scripts, {"name": volume, "mountPath": _WHOLE_VOLUME}]
    pods.add_first_init_container(maker)


def _volume(pods: Pods, folder: Folder) -> str:
    return pods.volume_for(Mount(pvc=folder.pvc, host_path=folder.host_path))
