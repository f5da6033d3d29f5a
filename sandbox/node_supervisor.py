"""PID 1 of a further node's namespaces. It ends, and the node's pods with it, when a component does.

Run as ``python -m sandbox.node_supervisor NODE [--taint]``.
"""

import sys
from pathlib import Path

from sandbox import components, processes
from sandbox.isolation import isolate
from sandbox.layout import CONTAINERD_SOCKET
from sandbox.node import Node, named
from sandbox.system import wait_until


def main(node: Node, tainted: bool) -> str:
    """Run the node, and return why it ended."""
    isolate(node)
    components.write_node_configuration(node, tainted)
    started = processes.start(components.RUNTIME_COMMAND, node.logs)
    wait_until(Path(CONTAINERD_SOCKET).exists, "containerd")
    started |= processes.start(components.kubelet(node), node.logs)
    return processes.reap_until_one_stops(started, node.logs)


if __name__ == "__main__":
    sys.exit(main(named(sys.argv[1]), "--taint" in sys.argv))
