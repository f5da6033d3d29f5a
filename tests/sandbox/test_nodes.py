"""Further nodes run pods that reach one another, until a node is cut."""

import sys

import pytest

import sandbox
from sandbox.__main__ import main
from sandbox.layout import API_SERVICE_ADDRESS, CHECKOUT
from sandbox.node import FIRST, TAINT
from sandbox.system import run
from tests.support.jobs import IMAGE
from tests.support.kube import wait_for

# Answers each connection with its node's name, and keeps counting in a file of the shared folder.
SERVER = """
import os, socket, threading, time
node = os.environ["NODE"]
def count():
    while True:
        with open(f"/shared/{node}", "a") as file:
            file.write(".")
        time.sleep(0.1)
server = socket.create_server(("", 7000))
threading.Thread(target=count).start()
print("serving on", node, flush=True)
while True:
    with server.accept()[0] as client:
        client.sendall(node.encode())
"""

CLIENT = """
import socket, sys
try:
    print(socket.create_connection((sys.argv[1], 7000), float(sys.argv[2])).recv(99).decode())
except OSError as error:
    print(type(error).__name__)
"""


@pytest.fixture
def servers(nodes, kube, tmp_path):
    """Node name → the address of a pod on it, which has the node's name."""
    names = (FIRST.name, *nodes.names)
    for name in names:
        container = {
            "name": "server",
            "image": IMAGE,
            "command": ["python3", "-c", SERVER],
            "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
            "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        }
        spec = {
            "containers": [container],
            "volumes": [{"name": "shared", "hostPath": {"path": str(tmp_path)}}],
            "tolerations": nodes.on(name)["tolerations"],
            "nodeSelector": nodes.on(name)["node_selector"],
            "terminationGracePeriodSeconds": 0,
        }
        kube.add("Pod", name, spec=spec)
    pods = kube.wait_for_pods(len(names))
    wait_for(lambda: all(f"serving on {name}\n" in kube.log(name) for name in names), "the servers")
    return {pod["spec"]["nodeName"]: pod["status"]["podIP"] for pod in pods}


def ask(kube, pod, address, seconds=60):
    kubectl = (
        sandbox.KUBECTL,
        f"--kubeconfig={kube.kubeconfig}",
        f"--namespace={kube.namespace}",
        "--cache-dir=",
    )
    return run(*kubectl, "exec", pod, "--", "python3", "-c", CLIENT, address, str(seconds)).strip()


def test_pods_reach_one_another_across_nodes_except_while_one_is_cut(nodes, kube, servers, tmp_path):
    lost, kept = nodes.names
    assert ask(kube, FIRST.name, servers[lost]) == lost
    assert ask(kube, lost, servers[kept]) == kept

    assert main(["cut", lost]) == 0

    # Longer than a lookup by ARP takes to fail with "No route to host".
    assert ask(kube, kept, servers[lost], seconds=4) == "TimeoutError"
    assert ask(kube, kept, servers[FIRST.name]) == FIRST.name
    counted = (tmp_path / lost).stat().st_size
    wait_for(lambda: (tmp_path / lost).stat().st_size > counted, "the cut node's pod to go on")

    assert main(["mend", lost]) == 0

    assert ask(kube, kept, servers[lost]) == lost


def test_a_cut_node_reaches_no_api_and_up_leaves_it_cut(nodes):
    lost = nodes.names[0]
    request = ["kubectl", "--cache-dir=", f"--server=https://{API_SERVICE_ADDRESS}", "get", "--raw=/readyz"]
    command = [sys.executable, "-m", "sandbox", "exec", f"--node={lost}", "--", *request]
    assert run(*command, cwd=CHECKOUT) == "ok"

    nodes.cut(lost)

    assert f"{lost} (cut)" in run(sys.executable, "-m", "sandbox", "up", "--nodes=3", cwd=CHECKOUT)
    with pytest.raises(sandbox.SandboxError, match=r"Timeout|deadline exceeded"):
        run(*command, "--request-timeout=1s", cwd=CHECKOUT)


def test_other_tests_pods_are_kept_off_the_further_nodes(nodes, cluster):
    for name in nodes.names:
        assert TAINT in cluster.get("nodes", name)["spec"]["taints"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [("sandbox", "the control plane"), ("elsewhere", "No node is named"), ("sandbox-16", "up --nodes 16")],
)
def test_cut_says_why_it_cannot(cluster, capsys, name, reason):
    assert main(["cut", name]) == 1
    assert reason in capsys.readouterr().err


@pytest.mark.matrix
def test_kubernetes_notices_a_cut_node_and_takes_it_back(nodes, kube, servers):
    lost = nodes.names[0]

    def taints():
        return {taint["key"] for taint in kube.get("nodes", lost)["spec"]["taints"]}

    nodes.cut(lost)
    wait_for(lambda: "node.kubernetes.io/unreachable" in taints(), "the node to count as unreachable")
    nodes.restore()

    assert taints() == {TAINT["key"]}
    assert ask(kube, lost, servers[FIRST.name]) == FIRST.name
