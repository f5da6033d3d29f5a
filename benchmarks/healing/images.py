"""A node unpacks an image when a pod first needs it. That must not happen during a recovery."""

import asyncio
from itertools import product

from airflow_mpi_provider.kubernetes.client.resources import PODS
from benchmarks.first_output import sandbox_namespace
from benchmarks.healing.placement import FURTHER_NODES
from benchmarks.plain_jobs import MPI_IMAGE, TORCH_IMAGE
from benchmarks.testbed import Settings
from sandbox.layout import NODE_NAME

_UNPACK_SECONDS = 300


async def unpack(settings: Settings) -> None:
    """Run each image once on each node."""
    async with sandbox_namespace(settings) as (testbed, namespace):
        for node, image in product((NODE_NAME, *FURTHER_NODES), (MPI_IMAGE, TORCH_IMAGE)):
            metadata = {"generateName": "unpack-", "namespace": namespace}
            main = {"name": "main", "image": image, "command": ["true"]}
            spec = {"nodeName": node, "restartPolicy": "Never", "containers": [main]}
            await testbed.admin.create(PODS, {"metadata": metadata, "spec": spec})
        async with asyncio.timeout(_UNPACK_SECONDS):
            while await testbed.admin.items(PODS, namespace, fieldSelector="status.phase!=Succeeded"):
                await asyncio.sleep(0.5)
