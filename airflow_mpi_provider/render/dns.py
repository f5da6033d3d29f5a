"""How a job's pods learn that their names exist, without asking for one too early.

A caching DNS server repeats "no such name" for up to 30 seconds, to everyone. Each named port of a headless
Service is a further name for all its pods, so names.sh asks for another of those every second.
"""

from airflow_mpi_provider.render.plan import Manifest

PORTS = 32
"""A name comes round again only after a cached answer for it has expired."""
MAX_PODS = 256
"""Of a job that waits in this way, since each answer lists them all."""


def service_ports() -> list[Manifest]:
    """Nothing listens on them. They are UDP, which service meshes leave alone."""
    return [{"name": f"n{number}", "port": number + 1, "protocol": "UDP"} for number in range(PORTS)]
