"""The configuration and command line of each program in the cluster."""

import json

from sandbox import control_plane
from sandbox.credentials import Credentials
from sandbox.layout import (
    API_PORT,
    CONDA,
    CONTAINERD_SOCKET,
    NODE_ADDRESS,
    NODE_NAME,
    PKI,
    POD_NETWORK,
    RUN,
    RUNTIME,
)
from sandbox.recipes import PAUSE

API_URL = f"https://{NODE_ADDRESS}:{API_PORT}"

_CREDENTIALS = Credentials(PKI)
_CONFIG = RUN / "config"
_KUBECONFIG = _CONFIG / "kubeconfig"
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
conf_dir = "{_CONFIG}/cni"
"""

_CNI = {
    "cniVersion": "1.0.0",
    "name": "sandbox",
    "plugins": [
        {
            "type": "bridge",
            "bridge": "cni0",
            "ipam": {
                "type": "host-local",
                "ranges": [[{"subnet": POD_NETWORK, "gateway": NODE_ADDRESS}]],
                "routes": [{"dst": "0.0.0.0/0", "gw": NODE_ADDRESS}],
            },
        }
    ],
}

_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": NODE_ADDRESS,
    "tlsCertFile": str(_CREDENTIALS.certificate_file),
    "tlsPrivateKeyFile": str(_CREDENTIALS.key_file),
    "authentication": {"x509": {"clientCAFile": str(_CREDENTIALS.ca_file)}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}",
    "clusterDNS": [NODE_ADDRESS],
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

# No cache, so a new pod resolves at once; no forwarding, so other names fail at once.
_COREFILE = f"""
cluster.local in-addr.arpa {{
    bind {NODE_ADDRESS}
    errors
    kubernetes {{
        kubeconfig {_KUBECONFIG} sandbox
        pods insecure
        ttl 0
    }}
}}
. {{
    bind {NODE_ADDRESS}
    template ANY ANY {{
        rcode NXDOMAIN
    }}
}}
"""

SERVERS = {
    "etcd": control_plane.etcd(RUN / "etcd", _ETCD_PORT, _ETCD_PORT + 1),
    "kube-apiserver": [
        *control_plane.api_server(_CREDENTIALS, NODE_ADDRESS, API_PORT, _ETCD_PORT),
        f"--kubelet-client-certificate={_CREDENTIALS.certificate_file}",
        f"--kubelet-client-key={_CREDENTIALS.key_file}",
        f"--kubelet-certificate-authority={_CREDENTIALS.ca_file}",
        "--kubelet-preferred-address-types=InternalIP",
    ],
    "containerd": [f"{RUNTIME}/usr/bin/containerd", f"--config={_CONFIG}/containerd.toml"],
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
        # A busy machine must not look like a lost node.
        "--node-monitor-grace-period=10m",
    ],
    "kube-scheduler": [f"{CONDA}/bin/kube-scheduler", *_CONTROLLER_FLAGS],
    "kubelet": [
        f"{CONDA}/bin/kubelet",
        f"--config={_CONFIG}/kubelet.json",
        f"--kubeconfig={_KUBECONFIG}",
        f"--hostname-override={NODE_NAME}",
        f"--node-ip={NODE_ADDRESS}",
    ],
    "coredns": [f"{CONDA}/bin/coredns", "-conf", f"{_CONFIG}/Corefile"],
}


def write_configuration() -> None:
    """Write the files that the commands above name."""
    (_CONFIG / "cni").mkdir(parents=True)
    (_CONFIG / "cni/sandbox.conflist").write_text(json.dumps(_CNI))
    (_CONFIG / "containerd.toml").write_text(_CONTAINERD)
    (_CONFIG / "kubelet.json").write_text(json.dumps(_KUBELET))
    (_CONFIG / "Corefile").write_text(_COREFILE)
    _CREDENTIALS.write_kubeconfig(_KUBECONFIG, API_URL)
