"""``python -m benchmarks.launches [COUNT]``: launches whose workers come late, on other nodes than the
launcher."""

import asyncio
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sandbox
from airflow_mpi_provider.job.stored.status import State
from airflow_mpi_provider.job.stored.tracking import Attempt, new_job_id
from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig
from airflow_mpi_provider.kubernetes.client.resources import PODS
from airflow_mpi_provider.runner.parsing.parse import parse_job
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.run import run
from benchmarks.testbed import NAMESPACES, Settings, existing_testbed, for_each
from sandbox.node import FURTHER, TAINT

_GATE = "airflow-mpi/late"
_LATE_SECONDS = 10
_IMAGES = {"OpenMPI": "airflow-mpi-demo:dev", "MPICH": "airflow-mpi-mpich:dev"}


def _late_workers(nodes: Sequence[str]) -> dict[str, Any]:
    """Two workers for the further nodes. They have no name in DNS until `_admit_late` lets them be
    scheduled."""
    among = {"key": "kubernetes.io/hostname", "operator": "In", "values": list(nodes)}
    required = {"nodeSelectorTerms": [{"matchExpressions": [among]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    template = {"spec": {"schedulingGates": [{"name": _GATE}]}}
    return {
        "workers": 2,
        "worker": {"tolerations": [dict(TAINT)], "affinity": affinity, "template": template},
    }


async def _admit_late(backend: KubernetesBackend, namespace: str, job_id: str) -> None:
    selector = f"airflow-mpi/job-id={job_id}"
    while not await backend.client.items(
        PODS, namespace, labelSelector=selector, fieldSelector="status.phase=Running"
    ):
        await asyncio.sleep(1)
    await asyncio.sleep(_LATE_SECONDS)
    for pod in await backend.client.items(
        PODS, namespace, labelSelector=f"{selector},airflow-mpi/role=worker"
    ):
        metadata = pod["metadata"]
        await backend.client.patch(
            PODS, namespace, metadata["name"], metadata["uid"], {"spec": {"schedulingGates": None}}
        )


async def launch(namespace: str, implementation: str, transport: str) -> bool:
    """Whether the job succeeds at its first attempt."""
    job = {"image": _IMAGES[implementation], "mpi_implementation": implementation, "transport": transport}
    job |= {"namespace": namespace, "backend": "native", "max_restarts": 0, "time_limits": {"start": 300}}
    job |= {"command": ["python", "-c", "from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2"]}
    spec = parse_job("mpi", job | _late_workers([node.name for node in FURTHER[:2]]), Path())
    attempt = Attempt(job_id=new_job_id())
    async with KubernetesBackend.open(ClusterConfig(kube_config_path=str(sandbox.KUBECONFIG))) as backend:
        admitting = asyncio.create_task(_admit_late(backend, namespace, attempt.job_id))
        outcome = await run(backend, spec, attempt, Reporter())
        admitting.cancel()
    if error := outcome.error():
        print(error, file=sys.stderr)
    return outcome.state is State.SUCCEEDED


async def _main(count: int) -> int:
    failed = 0
    async with existing_testbed(Settings(Path()), sandbox.KUBECONFIG) as testbed:
        namespace = await testbed.namespace("launches")
        try:
            for way in [
                (implementation, transport) for implementation in _IMAGES for transport in ("agent", "ssh")
            ]:
                succeeded = sum(await for_each([way] * count, lambda way: launch(namespace, *way)))
                print(f"{way[0]}, by {way[1]}: {succeeded} of {count}", flush=True)
                failed += count - succeeded
        finally:
            await testbed.admin.call("DELETE", NAMESPACES, None, namespace)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(asyncio.run(_main(int(sys.argv[1]) if sys.argv[1:] else 30)))
