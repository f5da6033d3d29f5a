"""Pod templates as plain Jobs behind a headless Service."""

from collections.abc import Sequence

from airflow_mpi_provider.render import scheduling
from airflow_mpi_provider.render.frame import Frame
from airflow_mpi_provider.render.plan import Manifest
from airflow_mpi_provider.render.pods import Pods
from airflow_mpi_provider.spec import tracking

_TOLD_TO_STOP = 143


def objects(frame: Frame, all_pods: Sequence[Pods]) -> tuple[Manifest, list[Manifest]]:
    """The lead's Job, suspended and still without metadata, and the objects that hang off it."""
    lead, *others = all_pods
    for pods in all_pods:
        _join_domain(frame, pods)
    lead.spec.setdefault("hostname", frame.root_name)
    gang = scheduling.pod_groups(frame, all_pods)
    # After either of these the workers have gone, so a retry would wait for them in vain.
    final = [_on_disruption("FailJob"), _on_exit(lead, _TOLD_TO_STOP)]
    root = {
        "suspend": True,
        "backoffLimit": frame.spec.backoff_limit,
        **frame.deadline,
        "podFailurePolicy": {"rules": final if frame.spec.backoff_limit else final[:1]},
        "template": lead.template,
    }
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {tracking.JOB: frame.root_name},
    }
    children = [
        frame.child("v1", "Service", "", spec=service),
        *gang,
        *(_indexed(frame, pods) for pods in others),
    ]
    return {"apiVersion": "batch/v1", "kind": "Job", "spec": root}, children


def _join_domain(frame: Frame, pods: Pods) -> None:
    pods.spec["subdomain"] = frame.name
    # For programs that call a pod by the bare name it gives for itself, as Hydra's proxies do.
    pods.spec.setdefault("dnsConfig", {}).setdefault("searches", []).append(f"{frame.domain}.cluster.local")


def _indexed(frame: Frame, pods: Pods) -> Manifest:
    # Without a rule, a Job answers an eviction by deleting its other pods and forgets why.
    failures: Manifest = {"backoffLimit": 0, "podFailurePolicy": {"rules": [_on_disruption("FailJob")]}}
    if frame.elastic:
        failures = {"backoffLimitPerIndex": 0, "podFailurePolicy": {"rules": [_on_disruption("Ignore")]}}
    spec = {
        "completionMode": "Indexed",
        "completions": pods.group.replicas,
        "parallelism": pods.group.replicas,
        **failures,
        # Idle workers that outlive the job under policy None are meant to.
        **({} if frame.spec.clean_pod_policy == "None" and frame.kind.idle else _later(frame.deadline)),
        "template": pods.template,
    }
    return frame.child("batch/v1", "Job", pods.group.name, spec=spec)


def _later(deadline: dict[str, int]) -> dict[str, int]:
    """These Jobs start before the lead's, and must not be stopped before it."""
    return {key: seconds + 60 for key, seconds in deadline.items()}


def _on_disruption(action: str) -> Manifest:
    return {"action": action, "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}


def _on_exit(pods: Pods, code: int) -> Manifest:
    codes = {"containerName": pods.main["name"], "operator": "In", "values": [code]}
    return {"action": "FailJob", "onExitCodes": codes}
