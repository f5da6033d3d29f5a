"""The names, addresses and folders of the nodes."""

from dataclasses import dataclass
from ipaddress import IPv4Network
from pathlib import Path

from sandbox.errors import SandboxError
from sandbox.layout import LOGS, NODE_NAME, POD_NETWORK, RUN


@dataclass(frozen=True)
class Node:
    """One node that the sandbox has or could have."""

    name: str
    network: IPv4Network
    """The addresses of the node and its pods."""
    folder: Path
    """Holds what it sees as ``/var/lib`` and ``/var/log``."""
    logs: Path

    @property
    def address(self) -> str:
        return str(self.network[1])


_FIRST_NETWORK, *_NETWORKS = IPv4Network(POD_NETWORK).subnets(new_prefix=20)

FIRST = Node(NODE_NAME, _FIRST_NETWORK, RUN, LOGS)
"""The node that shares the control plane's namespaces."""
FURTHER = tuple(
    Node(name := f"{NODE_NAME}-{number}", network, RUN / name, LOGS / name)
    for number, network in enumerate(_NETWORKS, start=2)
)
NODES = (FIRST, *FURTHER)

TAINT = {"key": "sandbox/further-node", "effect": "NoSchedule"}


def named(name: str) -> Node:
    """Return the node of that name, running or not."""
    for node in NODES:
        if node.name == name:
            return node
    raise SandboxError(f"No node is named {name!r}. The names are {FIRST.name}, {FURTHER[0].name} and so on.")
