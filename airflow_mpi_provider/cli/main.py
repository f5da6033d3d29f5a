"""``airflow-mpi``: the arguments and the exit codes. Commands are imported on use, so that help is quick."""

import argparse
import asyncio
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from airflow_mpi_provider import __version__
from airflow_mpi_provider.cli.pipes import discard_unread, print_if_read
from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError, TrainingJobError

INTERRUPTED = 130
_BROKEN_PIPE = 141
"""The exit code that a shell reports for a program that SIGPIPE has ended."""
_ON_CLUSTER = ("auto", "kubeflow", "native")


def exit_code(error: TrainingJobError) -> int:
    if isinstance(error, InvalidJobError):
        return 2
    if isinstance(error, ClusterError):
        return 3
    return 1


def _parse(words: list[str]) -> argparse.Namespace:
    """Parse the arguments. For ``exec``, the words after ``--`` are kept unparsed in ``command``."""
    command: list[str] = []
    if words[:1] == ["exec"] and "--" in words:
        separator = words.index("--")
        command = words[separator + 1 :]
        words = words[:separator]
    arguments = parser().parse_args(words)
    arguments.command = command
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Manifests and logs are UTF-8, whatever the locale's encoding is.
        sys.stdout.reconfigure(encoding="utf-8")
    module, function = arguments.handler.split(":")
    try:
        handler = getattr(import_module(f"{__package__}.{module}"), function)
        code: int = asyncio.run(handler(arguments))
        if sys.stdout:
            sys.stdout.flush()
    except TrainingJobError as error:
        print_if_read(str(error), sys.stderr)
        return exit_code(error)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        return _BROKEN_PIPE
    finally:
        discard_unread()
    return code


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="airflow-mpi",
        description="Run and manage multi-node training jobs.",
        epilog="Exit codes: 0 success, 1 the job failed, 2 bad input, 3 cluster unreachable, 130 stopped.",
    )
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(handler: str, text: str, *, cluster: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(handler.partition(":")[2], help=text, description=text)
        sub.set_defaults(handler=handler)
        if cluster:
            sub.add_argument("-n", "--namespace", help="by default the connection's or the context's")
            sub.add_argument("--conn-id", help="an Airflow connection to use instead of KUBECONFIG")
        return sub

    render = command("offline_commands:render", "print a job's manifests; needs no cluster", cluster=False)
    render.add_argument("file", type=Path)
    render.add_argument(
        "--backend", choices=_ON_CLUSTER, help="auto renders kubeflow where that can express it"
    )
    render.add_argument("--api-version", help="the Kubeflow version to render, such as v1")
    render.add_argument("-n", "--namespace")

    run = command("run_command:run", "run a job to its end, showing its output; Ctrl-C stops it")
    run.add_argument("file", type=Path)
    run.add_argument("--backend", choices=(*_ON_CLUSTER, "local"))
    run.add_argument(
        "--json", action="store_true", help="print only the task's return value on standard output"
    )

    ls = command("cluster_commands:ls", "list our jobs")
    ls.add_argument("--json", action="store_true")

    logs = command("cluster_commands:logs", "print a job's output")
    logs.add_argument("name")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")

    ranks = command("top_command:top", "show what each rank of a running job does, and what it uses")
    ranks.add_argument("name")
    ranks.add_argument("--json", action="store_true", help="print one sample of all ranks")
    ranks.add_argument("--once", action="store_true", help="print the table once, as in a pipe")
    ranks.add_argument("--all", action="store_true", help="print the table once, with a row for every rank")

    why = command("cluster_commands:why", "say why a job failed, or what it waits for")
    why.add_argument("name")
    why.add_argument("--json", action="store_true")

    enter = command(
        "exec_command:exec", "run a shell, or what follows --, in a rank's pod with its environment"
    )
    enter.add_argument("name")
    enter.add_argument("--rank", type=int, default=0)

    pause = command("cluster_commands:pause", "let a job's ranks save, and free its pods; its task waits")
    resume = command("cluster_commands:resume", "have a paused job's task start it again")
    for each in (pause, resume):
        each.add_argument("name")
    delete = command("cluster_commands:delete", "delete our jobs of these names, with their pods")
    delete.add_argument("names", nargs="+", metavar="name")

    gc = command("cluster_commands:gc", "delete our jobs that ended longer ago than their time_limits.keep")
    gc.add_argument("--older-than", metavar="TIME", help="use this time instead, such as 0 or 2h")

    for each in (ls, gc):
        each.add_argument("-A", "--all-namespaces", action="store_true")
    for each in (delete, gc):
        each.add_argument("--dry-run", action="store_true", help="only say what would be deleted")

    doctor = command(
        "cluster_commands:doctor", "check the connection, the served kinds, controllers and permissions"
    )
    doctor.add_argument("--image", help="also run a two-pod job with this image")
    doctor.add_argument("--backend", choices=_ON_CLUSTER, default="auto")

    command("offline_commands:schema", "print the JSON Schema of job files", cluster=False)
    return top
