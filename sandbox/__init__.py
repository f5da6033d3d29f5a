"""A Kubernetes for development, with real pods and no Docker. See ``docs/sandbox.md``."""

from sandbox.errors import SandboxError
from sandbox.layout import KUBECONFIG, KUBECTL
from sandbox.namespaces import command_inside, is_running
from sandbox.network import cut, mend
from sandbox.requirements import unavailable_reason

__all__ = [
    "KUBECONFIG",
    "KUBECTL",
    "SandboxError",
    "command_inside",
    "cut",
    "is_running",
    "mend",
    "unavailable_reason",
]
