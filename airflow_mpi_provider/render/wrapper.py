"""Our scripts: the ConfigMap that holds them with the job's settings, and the commands that start them."""

import shlex
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Literal

from airflow_mpi_provider.render.frame import Frame
from airflow_mpi_provider.render.plan import Manifest
from airflow_mpi_provider.render.pods import Pods, literal
from airflow_mpi_provider.spec import tracking

HOME = "/etc/airflow-mpi"
RUN = "/run/airflow-mpi"
SSH = f"{HOME}/bin/ssh"
CONFIG_MAP = "scripts"

_SCRIPTS = {
    script.name: script.read_text()
    for script in sorted(files("airflow_mpi_provider.render").joinpath("scripts").iterdir(), key=str)
}
_IN_HOME = (*(name for name in _SCRIPTS if name != "discover_hosts.sh"), "settings.sh", "ssh_config")
_KUBERNETES_GRACE = 30
_SUPERVISOR_FIRST = 60
"""Seconds by which pods outwait ``time_limits.start``, so that the supervisor can give the reason."""

Settings = Mapping[str, str | int | bool]


def attach(frame: Frame, pods: Pods) -> None:
    items = [{"key": name, "path": "bin/ssh" if name == "ssh.sh" else name} for name in _IN_HOME]
    scripts = {"name": f"{frame.name}-{CONFIG_MAP}", "defaultMode": 0o555, "items": items}
    pods.add_volume("airflow-mpi", {"configMap": scripts})
    pods.mount("airflow-mpi", HOME, readOnly=True)
    pods.add_volume("airflow-mpi-run", {"emptyDir": {}})
    pods.mount("airflow-mpi-run", RUN)


def wrap(pods: Pods, script: Literal["lead", "worker"], program: Sequence[str] = ()) -> bool:
    """Run the program, or else the template's own command, under our script. Returns whether that could be.

    It cannot for a container that relies on its image's ENTRYPOINT, which only the node knows.
    """
    main = pods.main
    # The template's words are written for Kubernetes, and may mean its $(NAME).
    args = [literal(word) for word in program] or [*main.get("command", ()), *main.get("args", ())]
    if not program and not main.get("command") and (args or script == "lead"):
        return False
    main["command"] = ["sh", f"{HOME}/start.sh", script]
    main.pop("args", None)
    if args:
        main["args"] = args
    if script == "lead":
        pods.annotations[tracking.WRAPPED] = "true"
    return True


def config_map(
    frame: Frame, all_pods: Sequence[Pods], settings: Settings, data: Mapping[str, str]
) -> Manifest:
    """``settings`` become the scripts' ``am_*`` variables, and ``data`` further entries."""
    spec = frame.spec
    values: Settings = {
        "job": frame.name,
        "shell": spec.shell,
        "setup": spec.setup or "",
        "grace": max(each.spec.get("terminationGracePeriodSeconds", _KUBERNETES_GRACE) for each in all_pods),
        "patience": frame.start_seconds + _SUPERVISOR_FIRST if frame.start_seconds else 0,
        "run_limit": frame.run_seconds or "",
        "backoff_limit": spec.backoff_limit,
        "elastic": frame.elastic,
        **settings,
    }
    text = "".join(f"am_{name}={_word(value)}\n" for name, value in values.items())
    entries = {"settings.sh": text, "ssh_config": "", **data, **_SCRIPTS}
    return frame.child("v1", "ConfigMap", CONFIG_MAP, immutable=True, data=entries)


def _word(value: str | int | bool) -> str:
    return "1" * value if isinstance(value, bool) else shlex.quote(str(value))
