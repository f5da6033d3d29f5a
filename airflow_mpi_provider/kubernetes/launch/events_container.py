"""The second container of the lead's pod, whose log holds only the agent's events."""

from copy import deepcopy

from airflow_mpi_provider.agent import channel
from airflow_mpi_provider.job.spec.quantities import amount
from airflow_mpi_provider.kubernetes.render import wrapper
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods

_ENOUGH = {"cpu": "100m", "memory": "32Mi"}
"""For a shell, and for the container runtime to start it promptly."""


def add(context: RenderContext, lead: Pods) -> None:
    main = lead.main
    container = {
        "name": channel.CONTAINER,
        "image": main["image"],
        "command": [wrapper.SHELL, f"{wrapper.HOME}/events.sh"],
        "volumeMounts": [
            each for each in main["volumeMounts"] if each["mountPath"] in (wrapper.HOME, wrapper.RUN)
        ],
        "imagePullPolicy": main.get("imagePullPolicy"),
        "securityContext": main.get("securityContext"),
        # A missing Secret then holds up both containers, and this one does not give up waiting for the other.
        "env": [each for each in main.get("env", ()) if _needs_object(each)],
        "envFrom": main.get("envFrom"),
        "resources": _resources(context, lead),
    }
    lead.spec["containers"].append({key: deepcopy(value) for key, value in container.items() if value})


def _needs_object(variable: Manifest) -> bool:
    return not {"secretKeyRef", "configMapKeyRef"}.isdisjoint(variable.get("valueFrom") or ())


def _resources(context: RenderContext, lead: Pods) -> Manifest:
    """A quota that asks the main container for a resource asks this one too.

    The amounts are 0, so that the pod fits wherever it would without this container. They cannot be under a
    LimitRange, or in a pod that is to keep the class Guaranteed.
    """
    given = lead.cpu_and_memory()
    minimum = context.container_minimum
    if not given or (minimum is None and (context.queue or not _is_guaranteed(given))):
        return {side: dict.fromkeys(amounts, "0") for side, amounts in given.items()}
    small = {name: max(size, (minimum or {}).get(name, size), key=amount) for name, size in _ENOUGH.items()}
    return {"requests": small, "limits": small}


def _is_guaranteed(resources: Manifest) -> bool:
    limits = resources.get("limits", {})
    requests = limits | resources.get("requests", {})
    return all(
        name in limits and amount(str(requests[name])) == amount(str(limits[name])) for name in _ENOUGH
    )
