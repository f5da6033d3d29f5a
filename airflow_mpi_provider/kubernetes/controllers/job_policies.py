"""What each native Job does when one of its pods ends.

The Job controller backs off before it repeats an index: 10 s at first, and twice as long each further time.
It goes on to a new index at once. So a Job that renumbers has far more indexes than pods, gives an index up
when its pod is to be replaced, and is complete as soon as one pod has succeeded.
"""

from collections.abc import Sequence

from airflow_mpi_provider.agent.events import SIGTERM_EXIT, SUCCESSOR_EXIT
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import INDEXES, Pods

_STOPPED_EXITS = (128, 137, SIGTERM_EXIT, 255)
"""A container's exit codes when its start is cancelled, it is killed or told to stop, or its node reboots."""
_UNLIMITED = 2**31 - 1
_MOST_RULES = 20
_RENUMBERING = {
    "completionMode": "Indexed",
    "completions": INDEXES,
    "successPolicy": {"rules": [{"succeededCount": 1}]},
}


def of_group(context: RenderContext, pods: Pods) -> Manifest:
    """What the group's Job does when one of its pods fails or is evicted."""
    if pods.spec["restartPolicy"] != "Never":
        # A Job accepts no rules for pods that restart in place.
        return {"backoffLimit": _UNLIMITED}
    if pods.is_renumbered:
        policy = {"rules": _renumbering_rules(pods)}
        return _RENUMBERING | {"backoffLimitPerIndex": _UNLIMITED, "podFailurePolicy": policy}
    limit = "backoffLimit" if pods.group.separate_jobs else "backoffLimitPerIndex"
    if pods.is_replaced:
        rules = [_on_disruption("Ignore"), _on_exit(pods, SIGTERM_EXIT, "Ignore")]
    elif context.spec.elastic:
        rules = [_on_disruption("Ignore")]
    elif pods.has_lead and pods.group.replicas > 1:
        # A Job that fails deletes its other pods, whose ranks may be able to finish.
        rules = [_on_disruption("FailIndex")]
    else:
        # Without a rule, a Job answers an eviction by deleting its other pods and forgets why.
        limit = "backoffLimit"
        rules = [_on_disruption("FailJob")]
    return {limit: 0, "podFailurePolicy": {"rules": rules}}


def _renumbering_rules(pods: Pods) -> list[Manifest]:
    """A crash ends the Job. A pod that was killed or refused is made again, after a back-off."""
    # Without the agent, only a pod with the same index can take another's place.
    action = "FailIndex" if pods.has_agent else "Ignore"
    rules = [
        _on_exit(pods, SUCCESSOR_EXIT, "FailIndex"),
        _on_disruption(action),
        _fail_unless(pods.main, _STOPPED_EXITS),
    ]
    # git exits with 128 when it fails, and a sidecar's exit says nothing about the pod.
    stopped = [code for code in _STOPPED_EXITS if code != 128]
    inits = (each for each in pods.spec.get("initContainers", ()) if "restartPolicy" not in each)
    return [*rules, *(_fail_unless(container, stopped) for container in inits)][:_MOST_RULES]


def of_lead(lead: Pods, retries: int) -> Manifest:
    rules = _lead_rules(lead, retries)
    if not lead.is_renumbered:
        return {"backoffLimit": retries, "podFailurePolicy": {"rules": rules}}
    # Only a lead that has handed over gets a successor. The last rule matches every other pod.
    scheduled = [{"type": "PodScheduled", "status": status} for status in ("True", "False")]
    otherwise = {"action": "FailJob", "onPodConditions": scheduled}
    policy = {"rules": [_on_exit(lead, SUCCESSOR_EXIT, "FailIndex"), *rules, otherwise]}
    return _RENUMBERING | {"parallelism": 1, "backoffLimitPerIndex": 0, "podFailurePolicy": policy}


def _lead_rules(lead: Pods, retries: int) -> list[Manifest]:
    """The Job's condition quotes the first rule that matches, and so says why even once the pod has gone."""
    if retries:
        # After either of these the workers have gone, so a retry would wait for them in vain.
        return [_on_disruption("FailJob"), _on_exit(lead, SIGTERM_EXIT)]
    if tracking.WRAPPED not in lead.annotations:
        return [_on_disruption("FailJob")]
    # Our lead exits with the program's own code only if the program had failed before any disruption.
    return [_fail_unless(lead.main, _STOPPED_EXITS), _on_disruption("FailJob")]


def _fail_unless(container: Manifest, codes: Sequence[int]) -> Manifest:
    others = {"containerName": container["name"], "operator": "NotIn", "values": list(codes)}
    return {"action": "FailJob", "onExitCodes": others}


def _on_disruption(action: str) -> Manifest:
    return {"action": action, "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}


def _on_exit(pods: Pods, code: int, action: str = "FailJob") -> Manifest:
    codes = {"containerName": pods.main["name"], "operator": "In", "values": [code]}
    return {"action": action, "onExitCodes": codes}
