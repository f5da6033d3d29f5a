"""OpenSSH: the port, the keys and the client configuration with which a job's pods reach each other."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from airflow_mpi_provider.job.spec.job import Ssh
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods
from airflow_mpi_provider.kubernetes.render.wrapper import HOME, RUN
from airflow_mpi_provider.kubernetes.transports.base import Setup, Transport

_DEFAULT_HOME = "/root/.ssh"
_KEYS = f"{HOME}-keys"
_HOST_ALIAS = "airflow-mpi"
_USUAL_NAMES = {"id_rsa": "ssh-privatekey", "id_rsa.pub": "ssh-publickey", "authorized_keys": "ssh-publickey"}
_UNPRIVILEGED_PORT = 2222
_HOST_PORTS = range(20_000, 30_000)
"""Below the ranges of node ports and of outgoing connections."""
_PORT_OPTION = re.compile(r"(?:sshd|plm_rsh_args)\b[^;&|\n]{0,500}?(?<![\w-])(?:-p ?|Port[= ])(\d{1,5})\b")


@dataclass(frozen=True)
class OpenSsh(Transport):
    mounts_home: bool
    """We make the Secret NAME-ssh and mount it in the user's home. Otherwise the controller may."""

    name = "ssh"
    uses_sshd = True

    def configure(self, context: RenderContext, all_pods: Sequence[Pods], options: Ssh) -> Setup:
        workers = all_pods[1:]
        own_sshd = any(pods.user_command for pods in workers)
        port = sshd_port(context, all_pods, options)
        # The user's own sshd trusts the keys in NAME-ssh, whoever makes that.
        suffix = "ssh" if self.mounts_home or own_sshd else "keys"
        home = (options.home or _DEFAULT_HOME) if self.mounts_home else None
        for pods in all_pods:
            _mount_keys(pods, f"{context.name}-{suffix}", home)
        reserve_port(workers, port)
        on_node = any(pods.spec.get("hostNetwork") for pods in workers)
        has_usual_port = bool(context.spec.manifest) and not on_node
        return Setup(
            {"port": port or "", "kubectl": "", "usual_port": has_usual_port},
            {
                "ssh_config": _client_config(context, port, own_sshd=own_sshd),
                "sshd_config": _server_config(has_usual_port=has_usual_port),
            },
            [_secret(context, suffix)] if self.mounts_home or not own_sshd else [],
        )


def sshd_port(context: RenderContext, all_pods: Sequence[Pods], options: Ssh) -> int | None:
    """None where only the image knows it."""
    workers = all_pods[1:]
    if options.port or any(pods.user_command for pods in workers):
        # The user's own sshd may be given one on its command line, or mpirun may be told to call one.
        found = (_PORT_OPTION.search(" ".join(pods.user_command)) for pods in reversed(all_pods))
        return options.port or next((int(match[1]) for match in found if match), None)
    if any(pods.spec.get("hostNetwork") for pods in workers):
        return host_port(context)
    return _UNPRIVILEGED_PORT


def host_port(context: RenderContext, offset: int = 0) -> int:
    """Jobs that share a node's network need different ports."""
    return _HOST_PORTS[(int(context.attempt.job_id[:8], 16) + offset) % len(_HOST_PORTS)]


def reserve_port(workers: Sequence[Pods], port: int | None) -> None:
    """Keep the scheduler from putting two servers for one port on a node."""
    for pods in workers:
        if port and pods.spec.get("hostNetwork"):
            ports = pods.main.setdefault("ports", [])
            if all(each.get("containerPort") != port for each in ports):
                ports.append({"containerPort": port, "hostPort": port})


def _key_pair() -> tuple[bytes, bytes]:
    # Quick to make and to use, and allowed in FIPS mode, which Ed25519 is not.
    key = ec.generate_private_key(ec.SECP256R1())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
    return private, key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n"


def _secret(context: RenderContext, suffix: str) -> Manifest:
    """New keys. They share one object, so that a submission that is resumed cannot mix two sets."""
    private, public = _key_pair()
    host_private, host_public = _key_pair()
    keys = {
        "ssh-privatekey": private,
        "ssh-publickey": public,
        "host-key": host_private,
        "known_hosts": f"{_HOST_ALIAS} ".encode() + host_public,
    }
    data = {name: base64.b64encode(key).decode() for name, key in keys.items()}
    return context.child("v1", "Secret", suffix, type="kubernetes.io/ssh-auth", immutable=True, data=data)


def _mount_keys(pods: Pods, secret_name: str, home: str | None) -> None:
    """For our scripts; and in ``home``, as MPIJob v2beta1 has them, for the image's own ssh and sshd."""
    pods.add_volume("airflow-mpi-keys", {"secret": {"secretName": secret_name, "defaultMode": 0o444}})
    pods.mount("airflow-mpi-keys", _KEYS, readOnly=True)
    if home and not pods.has_mount_within(home):
        items = [{"key": key, "path": path} for path, key in _USUAL_NAMES.items()]
        mode = 0o600 if home == _DEFAULT_HOME else 0o644
        pods.add_volume(
            "ssh-auth", {"secret": {"secretName": secret_name, "defaultMode": mode, "items": items}}
        )
        pods.mount("ssh-auth", home)


def _server_config(*, has_usual_port: bool) -> str:
    """On its usual port a manifest's launcher may call with the keys that the image has."""
    usual_keys = " .ssh/authorized_keys" if has_usual_port else ""
    lines = [
        f"HostKey {RUN}/host-key",
        f"AuthorizedKeysFile {_KEYS}/ssh-publickey{usual_keys}",
        "StrictModes no",
        "PidFile none",
        "PasswordAuthentication no",
        "ChallengeResponseAuthentication no",
        "UseDNS no",
        "LogLevel ERROR",
        "MaxStartups 200",
        "ClientAliveInterval 15",
        "ClientAliveCountMax 8",
    ]
    return "\n".join(lines) + "\n"


def _client_config(context: RenderContext, port: int | None, *, own_sshd: bool) -> str:
    """``own_sshd`` has a host key that we cannot know, and by default a port that only its image knows."""
    pinned = [f"HostKeyAlias {_HOST_ALIAS}", f"UserKnownHostsFile {_KEYS}/known_hosts", "CheckHostIP no"]
    # OpenSSH 9's first choice is slow to compute, and the lead connects to every worker twice.
    pinned.append("KexAlgorithms ecdh-sha2-nistp256,curve25519-sha256@libssh.org")
    lines = [
        f"IdentityFile {RUN}/key",
        "IdentitiesOnly yes",
        "BatchMode yes",
        "LogLevel ERROR",
        "ConnectTimeout 10",
        "ConnectionAttempts 10",
        "ServerAliveInterval 15",
        "ServerAliveCountMax 8",
        *([f"Port {port}"] if port else []),
        f"StrictHostKeyChecking {'no' if own_sshd else 'yes'}",
        *(["UserKnownHostsFile /dev/null", "Include /etc/ssh/ssh_config"] if own_sshd else pinned),
        "Host * !*.*",
        f"    HostName %h.{context.domain}",
    ]
    return "\n".join(lines) + "\n"
