"""What became of a lead pod that went while nothing watched it.

Its Job says the same whether the pod was taken away, or failed and was removed afterwards. Only events tell
the two apart, for as long as the cluster keeps them.
"""

from airflow_mpi_provider.backends.kubernetes import decode
from airflow_mpi_provider.backends.kubernetes.client import Client, Json, absent_is_fine
from airflow_mpi_provider.backends.kubernetes.resources import EVENTS

_PREFIX, _RANDOM = 58, 5
"""How many characters of a generated name come from the owner's at most, and how many are added."""


async def taken_from(client: Client, job: Json) -> str | None:
    """The name of the failed Job's pod, if it was removed before its program could end."""
    metadata, template, seen = job["metadata"], job["spec"]["template"], decode.job(job)
    blames_pod = seen.failed and seen.failed.reason in ("BackoffLimitExceeded", "PodFailurePolicy")
    # A Job itself deletes a pod whose container has been restarted too often.
    if not blames_pod or template["spec"]["restartPolicy"] != "Never":
        return None
    main = f"spec.containers{{{decode.main_container(template)['name']}}}"
    prefix = f"{metadata['name']}-"[:_PREFIX]

    async def events(selector: str) -> list[Json]:
        found = await client.items(EVENTS, metadata["namespace"], fieldSelector=selector)
        return [raw for raw in found if decode.event(raw).at >= (seen.resumed_at or seen.created_at)]

    with absent_is_fine(403):
        for stop in map(decode.event, await events(f"reason=Killing,involvedObject.fieldPath={main}")):
            # A failed probe has the same reason, in other words.
            if stop.name[:-_RANDOM] == prefix and stop.message.startswith("Stopping"):
                return stop.name
        # A pod's own events are younger than this one, so none of them has expired if it has not.
        made = await events(f"reason=SuccessfulCreate,involvedObject.uid={metadata['uid']}")
        if last := max(map(decode.event, made), key=lambda event: event.at, default=None):
            pod = last.message.rpartition(" ")[2]
            if not await events(f"reason=Started,involvedObject.name={pod},involvedObject.fieldPath={main}"):
                return pod
    return None
