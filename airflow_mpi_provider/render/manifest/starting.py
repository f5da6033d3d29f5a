"""How each of a manifest's main containers starts without its own controller.

Our scripts go before a container's command where that is possible, and beside it where it is not.
"""

from enum import Enum, auto
from pathlib import PurePosixPath

from airflow_mpi_provider.render.manifest.containers import hands_over, is_opaque
from airflow_mpi_provider.render.plan import Manifest
from airflow_mpi_provider.render.pods import Pods, literal
from airflow_mpi_provider.render.wrapper import HOME
from airflow_mpi_provider.spec import tracking
from airflow_mpi_provider.spec.manifest.origin import Origin, line_of

_HOST_RANKS = f"sh {HOME}/start.sh worker"
_BESIDE = f"""\
{_HOST_RANKS} &
host=$!
trap 'kill -TERM $host' TERM
trap 'exit 1' USR1
{{ "$@" || {{ echo "airflow-mpi: the container's command ended with exit code $?" >&2; kill -USR1 $$; }}; }} &
while :; do wait $host; code=$?; kill -0 $host 2>/dev/null || exit $code; done
"""


class Start(Enum):
    WRAPPED = auto()
    """Its command runs under our script; a worker's is its sshd."""
    UNTOUCHED = auto()
    """Only its image knows what it runs."""
    OURS = auto()
    """A worker for which the controller would have chosen the command."""
    BESIDE = auto()
    """A worker that idles until its controller's ``kubectl exec``: our sshd runs beside its command."""
    HOOKED = auto()
    """The same, where only the image knows the command: a postStart hook starts our sshd."""


def choose(origin: Origin, role: str, main: Manifest, *, by_ssh: bool) -> Start:
    """``by_ssh`` is how the lead is going to reach its workers, whatever it did under its own controller."""
    line = line_of(main)
    if role not in origin.kind.idle:
        return Start.UNTOUCHED if is_opaque(main) else Start.WRAPPED
    if origin.kind.name == "mpi" and not (line if origin.version == "v2beta1" else main.get("command")):
        return Start.OURS
    if not by_ssh and line and PurePosixPath(line[0]).name == "sshd":
        return Start.OURS
    if origin.version == "v2beta1" or any("sshd" in word for word in line):
        return Start.UNTOUCHED if is_opaque(main) else Start.WRAPPED
    return Start.HOOKED if is_opaque(main) else Start.BESIDE


def before(pods: Pods, start: Start) -> None:
    """Show the renderer the command that it is to wrap."""
    if start is not Start.UNTOUCHED:
        line = line_of(pods.main)
        _set_line(pods.main, {"command": list(line)} if start is Start.WRAPPED else {})


def after(pods: Pods, start: Start, written: Manifest) -> None:
    """Bring back what ``before`` has hidden of the ``written`` container."""
    main = pods.main
    if start is Start.BESIDE:
        _set_line(main, {"command": ["sh", "-c", literal(_BESIDE), "sh"], "args": list(line_of(written))})
    if start is Start.HOOKED:
        _set_line(main, written)
        hook = ["sh", "-c", f"{_HOST_RANKS} </dev/null >/dev/null 2>&1 &"]
        main.setdefault("lifecycle", {})["postStart"] = {"exec": {"command": hook}}
    if start in (Start.WRAPPED, Start.BESIDE) and hands_over(written):
        _set_line(main, {"args": list(line_of(main))})
        # The ENTRYPOINT may print before our script does.
        pods.annotations.pop(tracking.WRAPPED, None)


def _set_line(main: Manifest, source: Manifest) -> None:
    for key in ("command", "args"):
        main.pop(key, None)
        if key in source:
            main[key] = source[key]
