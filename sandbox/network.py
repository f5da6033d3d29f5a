"""The network inside: a bridge on each node, and a link from each further node to the first, which routes.

A link uses no ARP, so that nothing reports a lost node as unreachable. Without ARP a frame is addressed to
its sender's own hardware address: a link carries traffic while both ends have the same one, and silently
drops it while they differ.
"""

from collections.abc import Sequence
from pathlib import Path

from sandbox import namespaces
from sandbox.errors import SandboxError
from sandbox.layout import API_SERVICE_ADDRESS, BUSYBOX, DNS_ADDRESS, DNS_REPLICAS, RUN
from sandbox.node import FIRST, Node, named
from sandbox.system import locked, run

_JOINED, _CUT = "02:00:00:00:00:01", "02:00:00:00:00:02"
# The kernel's name for the other end of a new link.
_UPLINK = "veth0"


def cut(name: str) -> None:
    """Drop all traffic between a node, with its pods, and the rest of the cluster. Its processes run on."""
    if name == FIRST.name:
        raise SandboxError(
            f"The node {name} cannot be cut, because the control plane and DNS share its network. "
            "Add others with `python -m sandbox up --nodes 3`, and cut one of those."
        )
    _set_link(named(name), _CUT)


def mend(name: str) -> None:
    """Let a node's traffic through again. Kubernetes takes some seconds more to call it ready."""
    if name != FIRST.name:
        _set_link(named(name), _JOINED)


def is_cut(node: Node) -> bool:
    """Tell whether a running node is cut."""
    return node != FIRST and _CUT in run(*namespaces.command_inside(BUSYBOX, "ip", "link", "show", node.name))


def _set_link(node: Node, hardware_address: str) -> None:
    namespaces.require(node)
    _ip(f"link set {node.name} address {hardware_address}", prefix=namespaces.command_inside())


def set_up(node: Node) -> None:
    """Fill a node's new network namespace, while ``/proc`` is still that of whatever started the node."""
    _ip(
        "link set lo up",
        "link add cni0 type bridge",
        # Otherwise a bridge borrows a port's hardware address, and changes it as pods come and go.
        "link set cni0 address 02:00:0a:f4:00:01",
        f"address add {node.address}/{node.network.prefixlen} dev cni0",
        "link set cni0 up",
    )
    # There is no route out. A router says so at once, where a plain host lets the pod time out.
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    if node == FIRST:
        _ip(
            *(f"address add {each}/32 dev cni0" for each in (API_SERVICE_ADDRESS, DNS_ADDRESS, *DNS_REPLICAS))
        )
    else:
        _link_to_first(node)


def _link_to_first(node: Node) -> None:
    with locked(RUN / "link.lock"):
        _ip(
            f"link add {node.name} type veth",
            # In /proc, process 1 is the first node's supervisor; as an argument, it is this node's.
            f"link set {_UPLINK} netns 1",
            f"link set {node.name} address {_JOINED}",
            f"link set {node.name} arp off up",
            f"route add {node.network} dev {node.name}",
            prefix=("nsenter", "--net=/proc/1/ns/net"),
        )
    _ip(
        f"link set {_UPLINK} address {_JOINED}",
        f"link set {_UPLINK} arp off up",
        f"route add default dev {_UPLINK}",
    )


def _ip(*commands: str, prefix: Sequence[str] = ()) -> None:
    for command in commands:
        run(*prefix, BUSYBOX, "ip", *command.split())
