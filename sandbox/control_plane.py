"""Command lines of etcd and the API server, shared by the cluster and the bare API server."""

from pathlib import Path

from sandbox.credentials import Credentials
from sandbox.layout import CONDA, LOOPBACK, SERVICE_NETWORK


def etcd(data: Path, port: int, peer_port: int) -> list[str]:
    """Return the command of a one-member etcd whose data need not survive a crash."""
    url, peer_url = f"http://{LOOPBACK}:{port}", f"http://{LOOPBACK}:{peer_port}"
    return [
        str(CONDA / "bin/etcd"),
        f"--data-dir={data}",
        f"--listen-client-urls={url}",
        f"--advertise-client-urls={url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
        "--unsafe-no-fsync",
    ]


def api_server(credentials: Credentials, address: str, port: int, etcd_port: int) -> list[str]:
    """Return the command of an API server with RBAC, an admin token and service account tokens."""
    return [
        str(CONDA / "bin/kube-apiserver"),
        f"--etcd-servers=http://{LOOPBACK}:{etcd_port}",
        f"--bind-address={address}",
        f"--advertise-address={address}",
        f"--secure-port={port}",
        f"--tls-cert-file={credentials.certificate_file}",
        f"--tls-private-key-file={credentials.key_file}",
        f"--token-auth-file={credentials.token_file}",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
        f"--service-account-key-file={credentials.key_file}",
        f"--service-account-signing-key-file={credentials.key_file}",
        f"--service-cluster-ip-range={SERVICE_NETWORK}",
    ]
