"""What a manifest says that would be lost without its own controller."""

from collections.abc import Iterator

from airflow_mpi_provider.render.manifest.rebuilt import by_ssh, start_of
from airflow_mpi_provider.render.manifest.starting import Start
from airflow_mpi_provider.render.plan import Target
from airflow_mpi_provider.render.scheduling import queue_labels
from airflow_mpi_provider.spec.jobs import MXNetSpec, Scheduling
from airflow_mpi_provider.spec.manifest.references import texts
from airflow_mpi_provider.spec.manifest.specs import ManifestSpec

_POLICY = "manifest.spec.runPolicy"
_REMEDY = "Give it a command."
_CONTROLLERS = ("kubeflow.org/mpi-operator", "kubeflow.org/training-operator")
_CONTROLLER_FILES = ("/etc/mpi/kubexec.sh", "/opt/kube/kubectl", "/kubeflow/chainer-operator/")


def obstacles(spec: ManifestSpec, target: Target) -> Iterator[str]:
    """``spec`` has been through ``rebuilt.as_parameters``."""
    origin = spec.manifest
    manager = origin.run_policy.get("managedBy", _CONTROLLERS[0])
    if manager not in _CONTROLLERS:
        yield f"{_POLICY}.managedBy hands the job to {manager}, which needs it as written. Remove that."
    if by_ssh(target):
        for path, text in texts(origin.spec, "manifest.spec"):
            if file := next((file for file in _CONTROLLER_FILES if file in text), None):
                yield f"{path} uses {file}, which only its controller supplies. Remove that."
    elif origin.spec.get("runLauncherAsWorker"):
        yield "version v1 has no manifest.spec.runLauncherAsWorker."
    yield from _containers(spec, target)
    if target.backend == "native":
        yield from _policy(spec)


def _containers(spec: ManifestSpec, target: Target) -> Iterator[str]:
    split = isinstance(spec, MXNetSpec) and any(
        role and role.overrides for role in (spec.server, spec.worker)
    )
    for group in spec.groups():
        source, start = spec.replica_set(group), start_of(spec, group, target)
        place = f"the container {source.main['name']} in {source.path}"
        if start is Start.UNTOUCHED and (spec.setup or split or target.backend == "kubeflow"):
            purpose = "setup" if spec.setup else "overrides" if split else "our script"
            yield f"{place} relies on its image's ENTRYPOINT, so there is no room for {purpose}. {_REMEDY}"
        if start is Start.HOOKED and "postStart" in source.main.get("lifecycle", {}):
            yield f"{place} has a postStart hook and no command, so nothing can start sshd. {_REMEDY}"
        loses_ssh = spec.manifest.version == "v2beta1" and group.role == "worker" and not by_ssh(target)
        if loses_ssh and (start is not Start.OURS or source.probed_port):
            yield f"{place} runs or probes an sshd, and version v1 gives that no keys."
        if spec.kind == "mxnet" and source.restart not in (None, "Never"):
            yield f"{source.path}.restartPolicy restarts one role, which only its controller does. Use Never."


def _policy(spec: ManifestSpec) -> Iterator[str]:
    policy, gang = spec.manifest.run_policy, (spec.scheduling or Scheduling()).gang
    if policy.get("suspend") and not queue_labels(spec):
        yield f"{_POLICY}.suspend waits for someone to resume the Kubeflow object. Remove it."
    wanted = policy.get("schedulingPolicy", {})
    if wanted and not gang:
        yield (
            f"{_POLICY}.schedulingPolicy does not say which gang scheduler the cluster has. "
            'Give scheduling={"gang": "volcano"} or "scheduler-plugins".'
        )
    unknown = {"volcano": "scheduleTimeoutSeconds", "scheduler-plugins": "queue"}.get(gang or "")
    if unknown in wanted:
        yield f"{_POLICY}.schedulingPolicy.{unknown} means nothing to {gang}. Remove it."
