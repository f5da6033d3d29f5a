"""How a job's pods learn that their names exist, without asking for one too early.

A caching DNS server repeats "no such name" for up to 30 seconds, to everyone. Each named port of a headless
Service is a further name for all its pods, so plain.sh asks for another of those every second.
"""

from collections.abc import Sequence

from airflow_mpi_provider.agent.job import SERVICE_PORTS
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods

MAX_PODS = 256
"""Of a job that waits in this way, since each answer lists them all."""
_BRIEFLY = 10
SHORTEST_RUN = 8
"""Seconds after which a pod may end, if its program has ended sooner."""


def service_ports() -> list[Manifest]:
    """Nothing listens on them. They are UDP, which service meshes leave alone."""
    return [{"name": f"n{number}", "port": number + 1, "protocol": "UDP"} for number in range(SERVICE_PORTS)]


def headless_service(selector: dict[str, str], ports: list[Manifest]) -> Manifest:
    """The ``spec`` of a Service that lists its pods as soon as they have addresses."""
    return {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector, "ports": ports}


def settings(context: RenderContext, all_pods: Sequence[Pods], timeout: int = 60) -> dict[str, str | int]:
    """For plain.sh, in a job whose Service has those ports."""
    pods = context.pod_counts.total()
    # Pods on one node's network share an address, and an elastic program starts with the workers it has.
    uncountable = context.spec.elastic or any(each.spec.get("hostNetwork") for each in all_pods)
    if uncountable or not 1 < pods <= MAX_PODS:
        return {}
    return {"listed": pods, "listings": SERVICE_PORTS, "listing_limit": timeout}


def peer_settings(
    context: RenderContext, all_pods: Sequence[Pods], timeout: int = _BRIEFLY, lead_timeout: int = _BRIEFLY
) -> dict[str, str | int]:
    """Like `settings`, for pods that each run a program and end by themselves.

    A pod that has ended is listed no more, so the others wait only briefly. A manifest's pods also wait for
    the lead's own Service, and stay long enough for their names to be looked up.
    """
    found = settings(context, all_pods, timeout)
    pods = context.pod_counts.total()
    if context.spec.manifest is None or pods > MAX_PODS:
        return found
    # Where the pods cannot be counted, the first that is listed shows that the server has such names.
    found = found or {"listed": 1, "listings": SERVICE_PORTS, "listing_limit": timeout}
    return found | {
        "lead_service": f"{context.host_name(all_pods[0].group, 0)}.{context.namespace}.svc",
        "lead_service_limit": lead_timeout,
        "linger": SHORTEST_RUN if pods > 1 else 1,
    }
