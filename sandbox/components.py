"""The configuration and command line of each program in the cluster."""

import json
from pathlib import Path

from sandbox import control_plane
from sandbox.credentials import Credentials
from sandbox.layout import (
    API_PORT,
    CONDA,
    CONTAINERD_SOCKET,
    DNS_ADDRESS,
    DNS_REPLICAS,
    NODE_ADDRESS,
    PKI,
    RUN,
    RUNTIME,
)
from sandbox.node import FIRST, TAINT, Node
from sandbox.recipes import PAUSE

API_URL = f"https://{NODE_ADDRESS}:{API_PORT}"

_CREDENTIALS = Credentials(PKI)
_CONFIG = RUN / "config"
_KUBECONFIG = _CONFIG / "kubeconfig"
# Each node has a /var/lib of its own.
_NODE_CONFIG = Path("/var/lib/sandbox")
_CNI_FOLDER = _NODE_CONFIG / "cni"
_ETCD_PORT = 2379
# The defaults (20 to 50 requests a second) are felt when a job has many pods.
_QPS = 500

_CONTAINERD = f"""
version = 2
# This plugin would create /opt/containerd on the host.
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE.name}"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
disable_hugetlb_controller = true

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{RUNTIME}/usr/lib/cni"
conf_dir = "{_CNI_FOLDER}"
"""

_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "tlsCertFile": str(_CREDENTIALS.certificate_file),
    "tlsPrivateKeyFile": str(_CREDENTIALS.key_file),
    "authentication": {"x509": {"clientCAFile": str(_CREDENTIALS.ca_file)}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}",
    "clusterDNS": [DNS_ADDRESS],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "maxPods": 250,
    "kubeAPIQPS": _QPS,
    "kubeAPIBurst": _QPS,
    "registryPullQPS": 0,
    # The rest keeps the kubelet away from the host, and from reacting to the host's disk and memory.
    "featureGates": {"KubeletInUserNamespace": True},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "evictionHard": {"memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    "oomScoreAdj": 0,
    "volumePluginDir": "/var/lib/kubelet/volume-plugins",
}

# Times as kubeadm and AKS set them. Nothing is forwarded out, so other names fail at once.
_DNS_REPLICA = """
cluster.local in-addr.arpa {{
    bind {address}
    errors
    kubernetes {{
        kubeconfig {kubeconfig} sandbox
        pods insecure
        ttl 30
    }}
    cache 30
}}
"""

# In place of a Service, which would need kube-proxy.
_DNS_SERVICE = f"""
cluster.local in-addr.arpa {{
    bind {DNS_ADDRESS}
    errors
    forward . {" ".join(DNS_REPLICAS)} {{
        policy random
        max_fails 0
    }}
}}
. {{
    bind {DNS_ADDRESS}
    template ANY ANY {{
        rcode NXDOMAIN
    }}
}}
"""


RUNTIME_COMMAND = {
    "containerd": [f"{RUNTIME}/usr/bin/containerd", f"--config={_NODE_CONFIG}/containerd.toml"]
}


def kubelet(node: Node) -> dict[str, list[str]]:
    """Return the command of a node's kubelet."""
    return {
        "kubelet": [
            f"{CONDA}/bin/kubelet",
            f"--config={_NODE_CONFIG}/kubelet.json",
            f"--kubeconfig={_KUBECONFIG}",
            f"--hostname-override={node.name}",
            f"--node-ip={node.address}",
        ]
    }


SERVERS = {
    "etcd": control_plane.etcd(RUN / "etcd", _ETCD_PORT, _ETCD_PORT + 1),
    "kube-apiserver": [
        *control_plane.api_server(_CREDENTIALS, NODE_ADDRESS, API_PORT, _ETCD_PORT),
        f"--kubelet-client-certificate={_CREDENTIALS.certificate_file}",
        f"--kubelet-client-key={_CREDENTIALS.key_file}",
        f"--kubelet-certificate-authority={_CREDENTIALS.ca_file}",
        "--kubelet-preferred-address-types=InternalIP",
    ],
    **RUNTIME_COMMAND,
}

_CONTROLLER_FLAGS = [
    f"--kubeconfig={_KUBECONFIG}",
    "--leader-elect=false",
    "--secure-port=0",
    f"--kube-api-qps={_QPS}",
    f"--kube-api-burst={_QPS}",
]

API_CLIENTS = {
    "kube-controller-manager": [
        f"{CONDA}/bin/kube-controller-manager",
        *_CONTROLLER_FLAGS,
        f"--root-ca-file={_CREDENTIALS.ca_file}",
        f"--service-account-private-key-file={_CREDENTIALS.key_file}",
        "--flex-volume-plugin-dir=/var/lib/kubelet/volume-plugins",
    ],
    "kube-scheduler": [f"{CONDA}/bin/kube-scheduler", *_CONTROLLER_FLAGS],
    **kubelet(FIRST),
    "coredns": [f"{CONDA}/bin/coredns", "-conf", f"{_CONFIG}/Corefile"],
}


def write_configuration() -> None:
    """Write the files that the commands above name."""
    _CONFIG.mkdir()
    replicas = [_DNS_REPLICA.format(address=each, kubeconfig=_KUBECONFIG) for each in DNS_REPLICAS]
    (_CONFIG / "Corefile").write_text("".join([*replicas, _DNS_SERVICE]))
    _CREDENTIALS.write_kubeconfig(_KUBECONFIG, API_URL)
    write_node_configuration(FIRST, tainted=False)


def write_node_configuration(node: Node, tainted: bool) -> None:
    """Write the files of a node's runtime and kubelet, from inside its namespaces."""
    addresses = {
        "type": "host-local",
        "ranges": [[{"subnet": str(node.network), "gateway": node.address}]],
        "routes": [{"dst": "0.0.0.0/0", "gw": node.address}],
    }
    bridge = {"type": "bridge", "bridge": "cni0", "ipam": addresses}
    cni = {"cniVersion": "1.0.0", "name": "sandbox", "plugins": [bridge]}
    own = {"address": node.address, "registerWithTaints": [TAINT] if tainted else []}
    _CNI_FOLDER.mkdir(parents=True)
    (_CNI_FOLDER / "sandbox.conflist").write_text(json.dumps(cni))
    (_NODE_CONFIG / "containerd.toml").write_text(_CONTAINERD)
    (_NODE_CONFIG / "kubelet.json").write_text(json.dumps(_KUBELET | own))
