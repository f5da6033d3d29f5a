"""Running a kubeconfig's exec plugin, which prints a token or a client certificate.

The official client's ``ExecProvider`` is not used. It has no time limit and does not expose its process, so
a plugin that hangs would block a thread of the triggerer for ever. It also lets a plugin inherit the task's
input, and ignores ``interactiveMode`` and ``installHint``.
"""

import contextlib
import json
import math
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from airflow_mpi_provider._python import parse_time
from airflow_mpi_provider.exceptions import ClusterError

TIMEOUT = 30.0
"""Seconds after which a plugin that is not interactive is killed."""
_MIN_SECRET_LENGTH = 8
_MAX_ERROR_LENGTH = 500
_EXTENSION = "client.authentication.k8s.io/exec"


class PluginError(ClusterError):
    """The plugin ran and gave no credential. Running it again may succeed."""


@dataclass(frozen=True, repr=False)
class ExecCredential:
    token: str
    certificate: str
    key: str
    expires_at: float


def run(plugin: dict[str, Any], cluster: dict[str, Any], folder: Path, source: str) -> ExecCredential:
    """:param plugin: the ``exec`` section of a kubeconfig that lies in ``folder``."""
    failure = f"Cannot log in with {source}: its exec plugin {plugin['command']}"
    arguments = [str(each) for each in plugin.get("args") or ()]
    variables = {each["name"]: str(each["value"]) for each in plugin.get("env") or ()}
    interactive = plugin.get("interactiveMode") != "Never" and os.isatty(0) and sys.stdout.isatty()
    try:
        process = subprocess.Popen(
            [plugin["command"], *arguments],
            cwd=folder,
            env=os.environ | variables | {"KUBERNETES_EXEC_INFO": _request(plugin, cluster, interactive)},
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=None if interactive else subprocess.PIPE,
            errors="replace",
        )
    except (FileNotFoundError, PermissionError) as error:
        problem = "is not installed" if isinstance(error, FileNotFoundError) else "is not executable"
        hint = " ".join((plugin.get("installHint") or "").split())
        raise ClusterError(
            f"{failure} {problem}. Workers and the triggerer need it. {hint}".strip()
        ) from None
    except OSError as error:
        raise PluginError(f"{failure} could not be started: {error.strerror}.") from None
    with process:
        try:
            output, errors = process.communicate(timeout=None if interactive else TIMEOUT)
        except subprocess.TimeoutExpired:
            _kill(process.pid)
            raise PluginError(f"{failure} gave no answer within {TIMEOUT:g} s.") from None
    if process.returncode:
        argument_values = [argument.split("=", 1)[-1] for argument in arguments]
        said = _masked(errors or "", [*variables.values(), *argument_values])
        raise PluginError(f"{failure} exited with {process.returncode}. {said}".strip())
    try:
        return _parse(output)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise PluginError(f"{failure} printed no ExecCredential with a token or a certificate.") from None


def _request(plugin: dict[str, Any], cluster: dict[str, Any], interactive: bool) -> str:
    """The value of ``KUBERNETES_EXEC_INFO``."""
    spec: dict[str, Any] = {"interactive": interactive}
    if plugin.get("provideClusterInfo"):
        extensions = {each["name"]: each["extension"] for each in cluster.get("extensions") or ()}
        spec["cluster"] = {key: value for key, value in cluster.items() if key != "extensions"}
        spec["cluster"]["config"] = extensions.get(_EXTENSION)
    return json.dumps({"apiVersion": plugin["apiVersion"], "kind": "ExecCredential", "spec": spec})


def _parse(output: str) -> ExecCredential:
    status = json.loads(output)["status"]
    token = status.get("token") or ""
    certificate = status.get("clientCertificateData") or ""
    expiry = status.get("expirationTimestamp")
    if not token and not certificate:
        raise ValueError("no credential")
    return ExecCredential(
        token=token,
        certificate=certificate,
        key=status["clientKeyData"] if certificate else "",
        expires_at=parse_time(expiry).timestamp() if expiry else math.inf,
    )


def _masked(errors: str, given: list[str]) -> str:
    """The end of a plugin's error output, without the longer values it was given: any may be a secret."""
    for value in given:
        if len(value) >= _MIN_SECRET_LENGTH:
            errors = errors.replace(value, "***")
    return " ".join(errors.split())[-_MAX_ERROR_LENGTH:]


def _kill(pid: int) -> None:
    """Kill the plugin and its children. A plugin is often a script, and then it is a child that hangs."""
    plugin = psutil.Process(pid)
    for process in (plugin, *plugin.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
