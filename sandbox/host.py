"""The parts of the host that an ordinary Kubernetes node changes, and the sandbox must not."""

import socket
from pathlib import Path

_SYSCTLS = (
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
    "kernel/hostname",
    "net/ipv4/ip_forward",
)
_FOLDERS = (
    "/etc/cni",
    "/opt/cni",
    "/opt/containerd",
    "/run/containerd",
    "/run/netns",
    "/usr/libexec/kubernetes",
    "/var/lib/cni",
    "/var/lib/containerd",
    "/var/lib/kubelet",
    "/var/log/pods",
)


def snapshot() -> dict[str, list[str]]:
    """Describe the host as it is now, in a form that JSON keeps."""
    cgroups = Path("/sys/fs/cgroup")
    return {
        "sysctls": [f"{name}={Path('/proc/sys', name).read_text().strip()}" for name in _SYSCTLS],
        "cgroups": sorted(
            str(path) for pattern in ("kube*", "k8s*", "*/kube*", "*/k8s*") for path in cgroups.glob(pattern)
        ),
        "mounts": sorted(line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()),
        "interfaces": sorted(name for _, name in socket.if_nameindex()),
        "folders": [folder for folder in _FOLDERS if Path(folder).exists()],
    }
