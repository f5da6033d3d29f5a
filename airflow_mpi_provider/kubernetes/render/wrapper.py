"""Our scripts: the ConfigMap that holds them with the job's settings, and the commands that start them."""

import base64
import io
import shlex
import zipfile
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from pathlib import PurePosixPath
from typing import Literal

from airflow_mpi_provider.job.spec.command_line import literal
from airflow_mpi_provider.job.spec.groups import Entrypoint
from airflow_mpi_provider.job.spec.parsed_manifest import command_line, runs_its_arguments
from airflow_mpi_provider.job.spec.shell_line import first_script
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods

HOME = "/etc/airflow-mpi"
RUN = "/run/airflow-mpi"
SSH = f"{HOME}/bin/ssh"
CONFIG_MAP = "scripts"

SCRIPTS = files("airflow_mpi_provider.agent") / "scripts"
_SCRIPTS = {script.name: script.read_text() for script in sorted(SCRIPTS.iterdir(), key=str)}
_PATHS = {name: name for name in (*_SCRIPTS, "settings.sh", "ssh_config", "agent.json", "agent.zip")}
_PATHS = {key: path for key, path in _PATHS.items() if key != "discover_hosts.sh"} | {"ssh.sh": "bin/ssh"}
OUR_SOURCES = (*_SCRIPTS, "agent.zip")
"""The entries of the ConfigMap that are the same for every job."""
_KUBERNETES_GRACE = 30
_START_MARGIN = 60
"""Seconds by which pods outwait ``time_limits.start``, so that the supervisor can give the reason."""
_HOST_RANKS = f"sh {HOME}/start.sh worker"
_BESIDE = f"""\
{_HOST_RANKS} &
host=$!
trap 'kill -TERM $host' TERM
trap 'exit 1' USR1
{{ "$@" || {{ echo "airflow-mpi: the container's command ended with exit code $?" >&2; kill -USR1 $$; }}; }} &
while :; do wait $host; code=$?; kill -0 $host 2>/dev/null || exit $code; done
"""

Settings = Mapping[str, str | int | bool]


def attach(context: RenderContext, pods: Pods) -> None:
    items = [{"key": key, "path": path} for key, path in _PATHS.items()]
    scripts = {"name": f"{context.name}-{CONFIG_MAP}", "defaultMode": 0o555, "items": items}
    pods.add_volume("airflow-mpi", {"configMap": scripts})
    pods.mount("airflow-mpi", HOME, readOnly=True)
    pods.add_volume("airflow-mpi-run", {"emptyDir": {}})
    pods.mount("airflow-mpi-run", RUN)


def wrap(
    pods: Pods, script: Literal["lead", "worker"], program: Sequence[str] = (), prefix: Sequence[str] = ()
) -> None:
    """Run the program, or else the template's own command, under our script, or as the group says.

    Nothing can be put before an image's ENTRYPOINT, which only the node knows.
    """
    main, how = pods.main, pods.group.entrypoint
    # The template's words are written for Kubernetes, and may mean its $(NAME).
    written = command_line(main)
    if how is None:
        unknown = not main.get("command") and (written or script == "lead")
        how = Entrypoint.UNTOUCHED if unknown else Entrypoint.WRAPPED
    kept = written if how in (Entrypoint.WRAPPED, Entrypoint.UNTOUCHED) else ()
    pods.user_command = tuple(map(literal, program)) or kept
    pods.wrapped = bool(program) or how is not Entrypoint.UNTOUCHED
    if how is Entrypoint.POST_START:
        hook = ["sh", "-c", f"{_HOST_RANKS} </dev/null >/dev/null 2>&1 &"]
        main.setdefault("lifecycle", {})["postStart"] = {"exec": {"command": hook}}
    if how is Entrypoint.POST_START or not pods.wrapped:
        return
    command, args = [*prefix, "sh", f"{HOME}/start.sh", script], list(pods.user_command)
    if how is Entrypoint.BESIDE:
        command, args = ["sh", "-c", literal(_BESIDE), "sh"], list(written)
    if how in (Entrypoint.WRAPPED, Entrypoint.BESIDE) and runs_its_arguments(main):
        command, args = [], [*command, *args]  # The ENTRYPOINT comes first, and may print before our script.
    elif script == "lead":
        pods.annotations[tracking.WRAPPED] = "true"
    for key, words in (("command", command), ("args", args)):
        main.pop(key, None)
        main |= {key: words} if words else {}


def config_map(
    context: RenderContext, all_pods: Sequence[Pods], settings: Settings, data: Mapping[str, str]
) -> Manifest:
    """``settings`` become the scripts' ``am_*`` variables, and ``data`` further entries."""
    spec, code_folder = context.spec, str(PurePosixPath(all_pods[0].main.get("workingDir", "/"), "code"))
    mounts = {each["mountPath"] for pods in all_pods for each in pods.main.get("volumeMounts", ())}
    values: Settings = {
        "job": context.name,
        "namespace": context.namespace,
        "domain": context.domain,
        "shell": spec.shell,
        "setup": spec.setup or "",
        "grace": grace(all_pods),
        "patience": patience(context),
        "mounts": " ".join(sorted(mounts)),
        "code_folder": code_folder if spec.code else "",
        "code_script": first_script(spec.program or spec.line(context.groups[0])),
        "code_links": spec.working_dir is None and code_folder == "/code",
        "run_limit": context.run_seconds or "",
        "backoff_limit": spec.backoff_limit,
        "elastic": spec.elastic,
        **settings,
    }
    text = "".join(f"am_{name}={_word(context, all_pods, value)}\n" for name, value in values.items())
    entries = {"settings.sh": text, "ssh_config": "", "agent.json": "", **data, **_SCRIPTS}
    binary = {"agent.zip": base64.b64encode(agent_archive()).decode()}
    return context.child("v1", "ConfigMap", CONFIG_MAP, immutable=True, data=entries, binaryData=binary)


@cache
def agent_archive() -> bytes:
    """The package ``agent`` as a program that Python runs from one file."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for module in sorted((files("airflow_mpi_provider") / "agent").iterdir(), key=str):
            if module.name.endswith(".py"):
                path = module.name if module.name == "__main__.py" else f"agent/{module.name}"
                archive.writestr(zipfile.ZipInfo(path), module.read_bytes(), zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def grace(all_pods: Sequence[Pods]) -> int:
    return int(max(each.spec.get("terminationGracePeriodSeconds", _KUBERNETES_GRACE) for each in all_pods))


def patience(context: RenderContext) -> int:
    """Seconds for which pods wait for one another; 0 is for ever."""
    return context.start_seconds + _START_MARGIN if context.start_seconds else 0


def _word(context: RenderContext, all_pods: Sequence[Pods], value: str | int | bool) -> str:
    # Quoting may have changed how a secret is spelt.
    if isinstance(value, str) and context.secrets.is_in(value, value.replace("'\"'\"'", "'")):
        return f"${{{context.secrets.variable(value, all_pods)}-}}"
    return "1" * value if isinstance(value, bool) else shlex.quote(str(value))
