"""Fixtures for the Kubernetes that a test talks to: the sandbox, or an API server alone."""

import re
import secrets
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

import sandbox
from sandbox.apiserver import bare_api_server
from sandbox.cluster import is_ready
from sandbox.layout import CHECKOUT, HOME
from sandbox.node import FURTHER, TAINT, named
from sandbox.proxy import Proxy
from sandbox.system import locked
from tests.support import crds, rbac
from tests.support.controllers import probe
from tests.support.kube import Kube, KubeError, wait_for
from tests.support.session import leave_out

_SERVERS = ("api_server_v1", "api_server_without_crds", "api_server", "cluster")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "kind(name): the kind whose controller `backend` needs; mpi by default"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests with ``nodes`` take turns, so one xdist worker runs those that are in no other group."""
    for item in items:
        if "nodes" in item.fixturenames and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("nodes"))


def _bring_up(once, image_set, nodes=1):
    def up():
        command = [
            sys.executable,
            "-m",
            "sandbox",
            "up",
            f"--images={image_set}",
            f"--nodes={nodes}",
            "--taint",
        ]
        result = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)
        return result.stdout + result.stderr if result.returncode else None

    if failure := once(f"sandbox-{image_set}-{nodes}", up):
        pytest.fail(f"The sandbox did not come up:\n{failure}", pytrace=False)


@pytest.fixture(scope="session")
def cluster(once):
    """The sandbox, started if need be and left running."""
    if reason := sandbox.unavailable_reason():
        leave_out(f"Tests on real pods need the sandbox, which cannot run here: {reason}.")
    _bring_up(once, "all")
    with closing(Kube(sandbox.KUBECONFIG)) as admin:
        yield admin


@pytest.fixture(scope="session")
def extra_images(cluster, once):
    """Also load the images with Open MPI 5 and Intel MPI."""
    _bring_up(once, "extra")


@dataclass(frozen=True)
class Nodes:
    """The further nodes. Their taint keeps other tests' pods off them, so they may be cut."""

    admin: Kube
    names: tuple[str, ...]

    cut = staticmethod(sandbox.cut)
    mend = staticmethod(sandbox.mend)

    def on(self, name):
        """The options of a job's ``pod``, ``launcher`` or ``worker`` that put its pods on one node."""
        return {"tolerations": [dict(TAINT)], "node_selector": {"kubernetes.io/hostname": name}}

    @property
    def anywhere(self):
        """Those that leave the scheduler to choose among the further nodes."""
        among = {"key": "kubernetes.io/hostname", "operator": "In", "values": list(self.names)}
        required = {"nodeSelectorTerms": [{"matchExpressions": [among]}]}
        affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
        return {"tolerations": [dict(TAINT)], "affinity": affinity}

    def restore(self):
        """Mend them all, and wait until they take pods."""
        for name in self.names:
            self.mend(name)
        wait_for(lambda: all(map(self._is_back, self.names)), "the further nodes to be ready")

    def _is_back(self, name):
        # A node that was cut for under 50 s still counts as ready, but may be about to lose that.
        if not (lease := self.admin.within("kube-node-lease").get("leases", name)):
            return False
        renewed = lease["spec"]["renewTime"]
        recent = datetime.now(UTC) - datetime.fromisoformat(renewed) < timedelta(seconds=20)
        return recent and is_ready(named(name))


@pytest.fixture
def nodes(cluster, once):
    """Two further nodes, which no other test uses meanwhile, even in another run of pytest."""
    further = Nodes(cluster, tuple(node.name for node in FURTHER[:2]))
    with locked(HOME / "nodes.lock"):
        _bring_up(once, "all", nodes=1 + len(further.names))
        further.restore()  # A run that was killed may have left one cut.
        yield further
        further.restore()


@contextmanager
def _api_server(tmp_path_factory, versions):
    with (
        bare_api_server(tmp_path_factory.mktemp("api-server")) as server,
        closing(Kube(server.kubeconfig)) as admin,
    ):
        crds.install(admin, versions)
        yield admin


@pytest.fixture(scope="session")
def api_server(tmp_path_factory):
    """An API server with MPIJob v2beta1, MXJob and ChainerJob, and no controller of any sort."""
    with _api_server(
        tmp_path_factory, {"mpi": "v2beta1", "pytorch": "v1", "mxnet": "v1", "chainer": "v1alpha1"}
    ) as admin:
        yield admin


@pytest.fixture(scope="session")
def api_server_v1(tmp_path_factory):
    with _api_server(tmp_path_factory, {"mpi": "v1", "mxnet": "v1", "chainer": "v1alpha1"}) as admin:
        yield admin


@pytest.fixture(scope="session")
def api_server_without_crds(tmp_path_factory):
    with _api_server(tmp_path_factory, {}) as admin:
        yield admin


@pytest.fixture
def server(request):
    """The server that the test names, also as an indirect parameter of this fixture.

    If it names none, that is ``api_server`` under tests/api and ``cluster`` elsewhere.
    """
    usual = "api_server" if request.path.is_relative_to(CHECKOUT / "tests/api") else "cluster"
    named = next((name for name in _SERVERS if name in request.fixturenames), usual)
    return request.getfixturevalue(getattr(request, "param", named))


@contextmanager
def fresh_namespace(admin, hint):
    """A ``Kube`` for a new namespace, which is deleted afterwards without waiting."""
    stem = re.sub(r"[^a-z0-9]+", "-", hint.lower())[:24].strip("-")
    kube = admin.within(f"{stem}-{secrets.token_hex(3)}")
    admin.add("Namespace", kube.namespace)
    try:
        # Sooner than the controller manager would, and a bare API server has none.
        try:
            kube.add("ServiceAccount", "default")
        except KubeError as error:
            if error.status != 409:
                raise
        yield kube
    finally:
        admin.delete("namespaces", kube.namespace)
        # Kubernetes deletes a namespace's pods first, and an Indexed Job holds on to those it would replace.
        for name in kube.names("jobs"):
            kube.delete("jobs", name)


@pytest.fixture
def kube(server, request):
    with fresh_namespace(server, request.node.name) as bound:
        yield bound


@pytest.fixture
def namespace(kube):
    return kube.namespace


def product_kubeconfig(kube, path):
    """Write the kubeconfig that the product gets: on real pods, with deploy/'s roles and no more."""
    return kube.write_kubeconfig(path, rbac.grant(kube) if kube.kubeconfig == sandbox.KUBECONFIG else None)


@pytest.fixture
def kubeconfig(kube, tmp_path):
    return product_kubeconfig(kube, tmp_path / "kubeconfig")


@pytest.fixture
def proxy(kubeconfig, tmp_path):
    """A fault-injecting proxy. ``run_job``, ``start_job`` and ``dag_test`` go through it if a test has it."""
    with Proxy(kubeconfig, tmp_path / "proxy") as running:
        yield running


@pytest.fixture
def route(request, kubeconfig):
    """The kubeconfig by which the product reaches the server: the proxy's, if the test has one."""
    return request.getfixturevalue("proxy").kubeconfig if "proxy" in request.fixturenames else kubeconfig


@pytest.fixture(scope="session")
def controllers(cluster, once):
    """Kind → version, for each kind whose real controller runs in the sandbox."""

    def find():
        with fresh_namespace(cluster, "controller-probe") as bound:
            return probe(bound)

    return once("controllers", find)


@pytest.fixture
def need_controller(controllers):
    """``need_controller(kind)`` returns the served version, or leaves the test out."""

    def version(kind):
        if kind not in controllers:
            pytest.skip(f"No controller for {crds.RESOURCES[kind].kind} runs in the sandbox.")
        return controllers[kind]

    return version


@pytest.fixture
def job_kind(request):
    marker = request.node.get_closest_marker("kind")
    return marker.args[0] if marker else "mpi"


@pytest.fixture(params=["native", "kubeflow"])
def backend(request, job_kind):
    if request.param == "kubeflow":
        request.getfixturevalue("need_controller")(job_kind)
    return request.param
