"""``python -m sandbox up | down | status | exec``."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from sandbox import cluster, images, namespaces
from sandbox.errors import SandboxError
from sandbox.layout import KUBECONFIG, KUBECTL
from sandbox.recipes import IMAGE_SETS
from sandbox.requirements import OWN_CLUSTER_ADVICE, unavailable_reason


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return the exit code."""
    arguments = _parser().parse_args(argv)
    try:
        match arguments.action:
            case "up":
                return _up(arguments.images)
            case "down":
                cluster.down()
                print("The sandbox is stopped.")
                return 0
            case "status":
                return _status()
            case _:
                _exec(arguments.command)
    except SandboxError as error:
        print(error, file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m sandbox", description="A one-node Kubernetes.")
    actions = parser.add_subparsers(dest="action", required=True)
    up = actions.add_parser("up", help="install, start and load whatever is missing")
    up.add_argument("--images", choices=IMAGE_SETS, default="demo", help="which images to load")
    actions.add_parser("down", help="stop the cluster and its pods")
    actions.add_parser("status", help="describe the cluster; exit with 1 unless it is ready")
    inside = actions.add_parser("exec", help="run a command in the cluster's namespaces")
    inside.add_argument("command", nargs="+", help="the command, after --")
    return parser


def _up(image_set: str) -> int:
    if reason := unavailable_reason():
        raise SandboxError(f"The sandbox cannot run here: {reason}.\n\n{OWN_CLUSTER_ADVICE}")
    if not namespaces.is_running():
        print("Starting the sandbox. The first start downloads Kubernetes and builds images.", flush=True)
    # Layers keep the permissions of the files that we create, and pods need not be root.
    os.umask(0o022)
    cluster.up(IMAGE_SETS[image_set])
    return _status()


def _status() -> int:
    if not namespaces.is_running():
        print("The sandbox is not running.")
        return 1
    ready = cluster.is_ready()
    print(f"The sandbox is {'ready' if ready else 'running but not ready'} at {cluster.url()}.")
    print(f"  kubeconfig  {KUBECONFIG}")
    print(f"  kubectl     {KUBECTL}")
    print(f"  images      {' '.join(sorted(images.loaded()))}")
    return 0 if ready else 1


def _exec(command: Sequence[str]) -> NoReturn:
    line = namespaces.command_inside(*command)
    path = f"{KUBECTL.parent}{os.pathsep}{os.environ['PATH']}"
    os.execvpe(line[0], line, {**os.environ, "KUBECONFIG": str(KUBECONFIG), "PATH": path})


if __name__ == "__main__":
    sys.exit(main())
