"""``python -m sandbox up | down | status | exec | cut | mend``."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from sandbox import cluster, images, namespaces, network
from sandbox.errors import SandboxError
from sandbox.layout import KUBECONFIG, KUBECTL
from sandbox.node import FIRST, FURTHER, NODES, Node, named
from sandbox.recipes import IMAGE_SETS
from sandbox.requirements import OWN_CLUSTER_ADVICE, unavailable_reason


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return the exit code."""
    arguments = _parser().parse_args(argv)
    try:
        match arguments.action:
            case "up":
                return _up(arguments.images, arguments.nodes, arguments.taint)
            case "down":
                cluster.down()
                print("The sandbox is stopped.")
                return 0
            case "status":
                return _status()
            case "cut":
                network.cut(arguments.node)
                print(f"The node {arguments.node} is off the network.")
                return 0
            case "mend":
                network.mend(arguments.node)
                print(f"The node {arguments.node} is on the network.")
                return 0
            case _:
                _exec(arguments.command, named(arguments.node))
    except SandboxError as error:
        print(error, file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m sandbox", description="A Kubernetes without Docker.")
    actions = parser.add_subparsers(dest="action", required=True)
    up = actions.add_parser("up", help="install, start and load whatever is missing")
    up.add_argument("--images", choices=IMAGE_SETS, default="demo", help="which images to load")
    counts = range(1, len(NODES) + 1)
    up.add_argument(
        "--nodes", type=int, choices=counts, default=1, metavar="N", help="at least so many nodes"
    )
    up.add_argument("--taint", action="store_true", help="keep ordinary pods on the first node")
    actions.add_parser("down", help="stop the cluster and its pods")
    actions.add_parser("status", help="describe the cluster; exit with 1 unless it is ready")
    inside = actions.add_parser("exec", help="run a command in the cluster's namespaces")
    inside.add_argument("--node", default=FIRST.name, help="in those of this node")
    inside.add_argument("command", nargs="+", help="the command, after --")
    for action, text in (("cut", "drop all of a node's traffic"), ("mend", "let it through again")):
        actions.add_parser(action, help=text).add_argument("node", help=f"such as {FURTHER[0].name}")
    return parser


def _up(image_set: str, nodes: int, taint: bool) -> int:
    if reason := unavailable_reason():
        raise SandboxError(f"The sandbox cannot run here: {reason}.\n\n{OWN_CLUSTER_ADVICE}")
    if not namespaces.is_running():
        print("Starting the sandbox. The first start downloads Kubernetes and builds images.", flush=True)
    # Layers keep the permissions of the files that we create, and pods need not be root.
    os.umask(0o022)
    cluster.up(IMAGE_SETS[image_set], nodes, taint)
    return _status()


def _status() -> int:
    if not namespaces.is_running():
        print("The sandbox is not running.")
        return 1
    ready = cluster.is_ready()
    print(f"The sandbox is {'ready' if ready else 'running but not ready'} at {cluster.url()}.")
    print(f"  kubeconfig  {KUBECONFIG}")
    print(f"  kubectl     {KUBECTL}")
    print(f"  nodes       {', '.join(map(_describe, namespaces.running_nodes()))}")
    print(f"  images      {' '.join(sorted(images.loaded()))}")
    return 0 if ready else 1


def _describe(node: Node) -> str:
    if network.is_cut(node):
        return f"{node.name} (cut)"
    return node.name if cluster.is_ready(node) else f"{node.name} (not ready)"


def _exec(command: Sequence[str], node: Node) -> NoReturn:
    line = namespaces.command_inside(*command, node=node)
    path = f"{KUBECTL.parent}{os.pathsep}{os.environ['PATH']}"
    os.execvpe(line[0], line, {**os.environ, "KUBECONFIG": str(KUBECONFIG), "PATH": path})


if __name__ == "__main__":
    sys.exit(main())
