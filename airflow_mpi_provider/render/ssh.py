"""The keys and the client configuration with which a job's pods reach each other."""

import base64

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from airflow_mpi_provider.render.frame import Frame
from airflow_mpi_provider.render.plan import Manifest
from airflow_mpi_provider.render.pods import Pods
from airflow_mpi_provider.render.wrapper import HOME, RUN

DEFAULT_HOME = "/root/.ssh"
_KEYS = f"{HOME}-keys"
_HOST_ALIAS = "airflow-mpi"
_USUAL_NAMES = {"id_rsa": "ssh-privatekey", "id_rsa.pub": "ssh-publickey", "authorized_keys": "ssh-publickey"}


def _key_pair() -> tuple[bytes, bytes]:
    # Quick to make and to use, and allowed in FIPS mode, which Ed25519 is not.
    key = ec.generate_private_key(ec.SECP256R1())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
    return private, key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n"


def secret(frame: Frame, suffix: str) -> Manifest:
    """New keys. They share one object, so that a submission that is resumed cannot mix two sets."""
    (private, public), (host_private, host_public) = _key_pair(), _key_pair()
    keys = {
        "ssh-privatekey": private,
        "ssh-publickey": public,
        "host-key": host_private,
        "known_hosts": f"{_HOST_ALIAS} ".encode() + host_public,
    }
    data = {name: base64.b64encode(key).decode() for name, key in keys.items()}
    return frame.child("v1", "Secret", suffix, type="kubernetes.io/ssh-auth", immutable=True, data=data)


def mount_keys(pods: Pods, secret_name: str, home: str | None) -> None:
    """For our scripts; and in ``home``, as MPIJob v2beta1 has them, for the image's own ssh and sshd."""
    pods.add_volume("airflow-mpi-keys", {"secret": {"secretName": secret_name, "defaultMode": 0o444}})
    pods.mount("airflow-mpi-keys", _KEYS, readOnly=True)
    if home and not pods.has_mount_within(home):
        items = [{"key": key, "path": path} for path, key in _USUAL_NAMES.items()]
        mode = 0o600 if home == DEFAULT_HOME else 0o644
        pods.add_volume(
            "ssh-auth", {"secret": {"secretName": secret_name, "defaultMode": mode, "items": items}}
        )
        pods.mount("ssh-auth", home)


def client_config(frame: Frame, port: int | None, *, own_sshd: bool) -> str:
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
        f"    HostName %h.{frame.domain}",
    ]
    return "\n".join(lines) + "\n"
