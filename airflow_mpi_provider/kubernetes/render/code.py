"""The init container that fills a pod's ``code`` folder."""

import base64
from pathlib import PurePosixPath

from airflow_mpi_provider.job.spec.code import Code
from airflow_mpi_provider.kubernetes.render import wrapper
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods, is_within, merged, mount_options

CONTAINER = "code"
SECRET = "code"
"""The end of the name of the Secret that has small code, or the link to large code."""
_ARCHIVE = "code.tar.gz"
# Where the scripts work.
_TARGET = f"{wrapper.RUN}-code"
_SOURCE = f"{wrapper.HOME}-code"
_UNATTENDED_RENEWAL_SECONDS = 180
"""Only a sensor could renew the link of a job that no task waits for."""


def attach(context: RenderContext, pods: Pods, code: Code) -> None:
    source = code.git or code.rsync or f"{_SOURCE}/{_ARCHIVE}"
    fetcher = pods.helper(CONTAINER, [wrapper.SHELL, *_script(context, code, source)], code.image)
    mounts: list[Manifest] = [{"name": "airflow-mpi-code", "mountPath": _TARGET}]
    if secret_name := code.secret or (code.path and f"{context.name}-{SECRET}"):
        pods.add_volume("airflow-mpi-code-source", {"secret": {"secretName": secret_name}})
        mounts.append({"name": "airflow-mpi-code-source", "mountPath": _SOURCE, "readOnly": True})
    # The launcher lacks the job's mounts, and the source may lie on one.
    for path, mount in context.spec.mounts.items():
        if mount and is_within(source.removeprefix("file://"), path) and path not in pods.group.mounts:
            mounts.append({"name": pods.volume_for(mount), "mountPath": path, **mount_options(mount)})
    fetcher["volumeMounts"] = merged(fetcher["volumeMounts"], mounts, "mountPath")
    pods.add_first_init_container(fetcher)
    pods.add_volume("airflow-mpi-code", {"emptyDir": {}})
    pods.mount("airflow-mpi-code", str(PurePosixPath(pods.main.setdefault("workingDir", "/"), "code")))


def _script(context: RenderContext, code: Code, source: str) -> list[str]:
    if code.archive and context.spec.has_large_code:
        seconds = wrapper.start_timeout(context) or wrapper.FOR_EVER
        if not context.attempt.supervised:
            seconds = _UNATTENDED_RENEWAL_SECONDS
        return [f"{wrapper.HOME}/stored_code.sh", code.archive.sha256, str(seconds)]
    method = "git" if code.git else "rsync" if code.rsync else "tar"
    return [f"{wrapper.HOME}/code.sh", method, source, code.ref or "HEAD"]


def secrets(context: RenderContext) -> list[Manifest]:
    """The Secret from which pods get local ``code``, if there is any."""
    archive = context.spec.code.archive if context.spec.code else None
    if archive is None:
        return []
    if archive.compressed is None or context.spec.has_large_code:
        return [context.child("v1", "Secret", SECRET, data=link_data(context.attempt.code_link))]
    data = {_ARCHIVE: base64.b64encode(archive.compressed).decode()}
    return [context.child("v1", "Secret", SECRET, immutable=True, data=data)]


def link_data(link: str) -> dict[str, str]:
    return {"link": base64.b64encode(link.encode()).decode()}
