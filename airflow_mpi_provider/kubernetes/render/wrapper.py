"""Our scripts: the ConfigMap that holds them with the job's settings, and the commands that start them."""

import base64
import shlex
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Literal

from airflow_mpi_provider.job.agent_files import SCRIPTS, agent_archive
from airflow_mpi_provider.job.script_settings import Settings, settings_text, setup_settings
from airflow_mpi_provider.job.spec.command_line import literal
from airflow_mpi_provider.job.spec.groups import Entrypoint
from airflow_mpi_provider.job.spec.parsed_manifest import command_line, runs_its_arguments
from airflow_mpi_provider.job.spec.pipelines import with_failing_pipes
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods

HOME = "/etc/airflow-mpi"
RUN = "/run/airflow-mpi"
SSH = f"{HOME}/bin/ssh"
RANK_SCRIPT = f"{HOME}/rank.sh"
TORCHRUN_RANK_SCRIPT = f"{HOME}/torchrun_rank.sh"
SHELL = "/bin/sh"
"""Its whole path is given, since the container's PATH may lead nowhere."""
CONFIG_MAP = "scripts"
OUR_SOURCES = (*SCRIPTS, "agent.zip")
"""The entries of the ConfigMap that are the same for every job."""

_OWN_FILES = ("settings.sh", "ssh_config", "sshd_config", "agent.json")
_ITEMS = [
    *((name, name) for name in (*OUR_SOURCES, *_OWN_FILES) if name not in ("discover_hosts.sh", "ssh.sh")),
    ("ssh.sh", "bin/ssh"),
    ("rank.sh", "torchrun_rank.sh"),
]
_PYTHONS = "python3 python /usr/bin/python3 /opt/conda/bin/python3 /usr/libexec/platform-python"
FOR_EVER = 2**31 - 1
_KUBERNETES_GRACE = 30
_START_MARGIN = 60
"""Seconds by which pods outwait ``time_limits.start``, so that the supervisor can give the reason."""
_HOST_RANKS = f"{SHELL} {HOME}/start.sh worker"
_BESIDE = f"""\
{_HOST_RANKS} &
host=$!
trap 'kill -TERM $host' TERM
trap 'exit 1' USR1
{{ "$@" || {{ echo "airflow-mpi: the container's command ended with exit code $?" >&2; kill -USR1 $$; }}; }} &
while :; do wait $host; code=$?; kill -0 $host 2>/dev/null || exit $code; done
"""


def attach(context: RenderContext, pods: Pods) -> None:
    items = [{"key": key, "path": path} for key, path in _ITEMS]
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
    main = pods.main
    how = pods.group.entrypoint
    # The template's words are written for Kubernetes, and may mean its $(NAME).
    written = command_line(main)
    if how is None:
        is_unknown = not main.get("command") and (written or script == "lead")
        how = Entrypoint.UNTOUCHED if is_unknown else Entrypoint.WRAPPED
    kept = written if how in (Entrypoint.WRAPPED, Entrypoint.UNTOUCHED) else ()
    pods.user_command = tuple(map(literal, with_failing_pipes(program))) or with_failing_pipes(kept, literal)
    pods.wrapped = bool(program) or how is not Entrypoint.UNTOUCHED
    if how is Entrypoint.POST_START:
        hook = [SHELL, "-c", f"{_HOST_RANKS} </dev/null >/dev/null 2>&1 &"]
        main.setdefault("lifecycle", {})["postStart"] = {"exec": {"command": hook}}
    if how is Entrypoint.POST_START or not pods.wrapped:
        return
    command = [*prefix, SHELL, f"{HOME}/start.sh", script]
    args = list(pods.user_command)
    if how is Entrypoint.BESIDE:
        command = [SHELL, "-c", literal(_BESIDE), "sh"]
        args = list(written)
    if how in (Entrypoint.WRAPPED, Entrypoint.BESIDE) and runs_its_arguments(main):
        # The ENTRYPOINT comes first, and may print before our script.
        args = [*command, *args]
        command = []
    elif script == "lead":
        pods.annotations[tracking.WRAPPED] = "true"
    for key, words in (("command", command), ("args", args)):
        main.pop(key, None)
        if words:
            main[key] = words


def config_map(
    context: RenderContext, all_pods: Sequence[Pods], settings: Settings, data: Mapping[str, str]
) -> Manifest:
    """``settings`` become the scripts' ``am_*`` variables, and ``data`` further entries."""
    spec = context.spec
    code_folder = str(PurePosixPath(all_pods[0].main.get("workingDir", "/"), "code"))
    mounts = {each["mountPath"] for pods in all_pods for each in pods.main.get("volumeMounts", ())}
    values: Settings = {
        "job": context.name,
        "namespace": context.namespace,
        "domain": context.domain,
        **setup_settings(spec, code_folder, starts_in_root=code_folder == "/code"),
        "grace": grace(all_pods),
        "start_timeout": start_timeout(context) or FOR_EVER,
        "run": RUN,
        "termination_log": "/dev/termination-log",
        "pythons": _PYTHONS,
        "linger": 1,
        "mounts": " ".join(sorted(mounts)),
        "idle_limit": context.spec.limits.idle is not None,
        "run_limit": context.run_seconds or "",
        "backoff_limit": spec.backoff_limit,
        "elastic": spec.elastic,
        **settings,
    }
    text = settings_text(values, lambda value: _word(context, all_pods, value))
    entries = {**dict.fromkeys(_OWN_FILES, ""), "settings.sh": text, **data, **SCRIPTS}
    binary = {"agent.zip": base64.b64encode(agent_archive()).decode()}
    return context.child("v1", "ConfigMap", CONFIG_MAP, immutable=True, data=entries, binaryData=binary)


def grace(all_pods: Sequence[Pods]) -> int:
    return int(max(each.spec.get("terminationGracePeriodSeconds", _KUBERNETES_GRACE) for each in all_pods))


def start_timeout(context: RenderContext) -> int | None:
    """Seconds for which pods wait for one another."""
    return context.start_seconds + _START_MARGIN if context.start_seconds else None


def _word(context: RenderContext, all_pods: Sequence[Pods], value: str) -> str:
    # Quoting may have changed how a secret is spelt.
    if context.secrets.is_in(value, value.replace("'\"'\"'", "'")):
        return f"${{{context.secrets.variable(value, all_pods)}-}}"
    return shlex.quote(value)
