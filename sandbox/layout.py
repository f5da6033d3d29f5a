"""Where the sandbox keeps its files, and the addresses that it uses inside its own network."""

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
HOME = (CHECKOUT / ".sandbox").resolve()  # Several work trees may link to one.

KUBECONFIG = HOME / "kubeconfig"
KUBECTL = HOME / "bin" / "kubectl"

# Downloaded or built once.
APT = HOME / "apt"
CONDA = HOME / "conda"
RUNTIME = HOME / "runtime"
LAYERS = HOME / "layers"
CACHE = HOME / "cache"

# One cluster's state, discarded when the next cluster starts.
RUN = HOME / "run"
LOGS = RUN / "logs"
PKI = RUN / "pki"
SUPERVISOR_RECORD = RUN / "supervisor.json"
HOST_RECORD = RUN / "host.json"
# Relative to RUN: the absolute path may exceed the 108 bytes that a Unix socket's address can hold.
API_SOCKET = "api.sock"

BUSYBOX = RUNTIME / "usr/bin/busybox"
CONTAINERD_SOCKET = "/run/containerd/containerd.sock"

LOOPBACK = "127.0.0.1"
NODE_NAME = "sandbox"
NODE_ADDRESS = "10.244.0.1"
POD_NETWORK = "10.244.0.0/16"
SERVICE_NETWORK = "10.96.0.0/16"
API_SERVICE_ADDRESS = "10.96.0.1"
DNS_ADDRESS = "10.96.0.10"
DNS_REPLICAS = ("10.96.0.11", "10.96.0.12")
API_PORT = 6443
