"""DNS has two replicas that each cache, negative answers too, and a pod's lookup may reach either."""

import sandbox
from sandbox.layout import BUSYBOX, DNS_ADDRESS, DNS_REPLICAS
from sandbox.system import run
from tests.support.jobs import IMAGE
from tests.support.kube import wait_for


def lookups(name, server, count=1):
    """For each of so many lookups, whether the server knew the name."""
    script = 'for _ in $(seq "$3"); do "$0" nslookup -type=a "$1" "$2" || true; done'
    output = run(*sandbox.command_inside("sh", "-c", script, BUSYBOX, name, server, str(count)))
    answers = output.split("Server:")[1:]
    assert len(answers) == count
    assert all("NXDOMAIN" in each or "Name:" in each for each in answers), output
    return ["Name:" in each for each in answers]


def add_service(kube, name):
    kube.add("Service", name, spec={"ports": [{"port": 1}]})
    return f"{name}.{kube.namespace}.svc.cluster.local"


def test_only_the_replica_that_was_asked_too_early_goes_on_denying_a_name(kube):
    early, late = DNS_REPLICAS
    name = f"job.{kube.namespace}.svc.cluster.local"
    assert lookups(name, early) == [False]

    add_service(kube, "job")
    # Replicas learn of Services in order. Each try has a new name, since a denial would be cached.
    tries = (add_service(kube, f"later-{number}") for number in range(1000))
    wait_for(lambda: all(lookups(next(tries), each) == [True] for each in DNS_REPLICAS), "the replicas")

    assert (lookups(name, early), lookups(name, late)) == ([False], [True])
    assert set(lookups(name, DNS_ADDRESS, 40)) == {False, True}


def test_a_pod_on_a_further_node_asks_the_address_in_front_of_both(nodes, kube):
    command = ["sh", "-c", "cat /etc/resolv.conf; getent hosts kubernetes.default"]
    spec = {"nodeName": nodes.names[0], "containers": [{"name": "main", "image": IMAGE, "command": command}]}
    kube.add("Pod", "lookup", spec=spec | {"restartPolicy": "Never"})
    kube.wait_for_pods(phase="Succeeded")

    assert f"nameserver {DNS_ADDRESS}\n" in kube.log("lookup")
    assert "kubernetes.default.svc.cluster.local" in kube.log("lookup")
