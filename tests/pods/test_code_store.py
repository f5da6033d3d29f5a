"""Large code on its way through a real S3-compatible server to real pods."""

import gzip
import hashlib
import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from random import Random
from types import SimpleNamespace

import pytest

from airflow_mpi_provider import MPIJobOperator, PyTorchJobOperator
from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError
from tests.support.gate import WAIT_IN_SHELL
from tests.support.jobs import IMAGE
from tests.support.kube import wait_for
from tests.support.object_store import BUCKET, proxy_for_pods, seaweedfs

pytestmark = pytest.mark.xdist_group("object-store")
matrix = pytest.mark.matrix

TOKENIZER = Random(0).randbytes(5_000_000)
CHECK = 'echo "::result::\\"$(sha256sum <code/assets/tokenizer.json | cut -c -64)\\""'
RIGHT = hashlib.sha256(TOKENIZER).hexdigest()


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as running:
        yield running


@pytest.fixture
def store(seaweed, cluster, tmp_path, tmp_path_factory, monkeypatch):
    """A folder in the bucket with a connection of its own, since Airflow keeps one client for each."""
    name = f"s{secrets.token_hex(4)}"
    monkeypatch.setenv(f"AIRFLOW_CONN_{name.upper()}", seaweed.connection())
    (tmp_path / "repo/assets").mkdir(parents=True)
    (tmp_path / "repo/assets/tokenizer.json").write_bytes(TOKENIZER)
    url = f"s3://{name}@{BUCKET}/{name}"
    with proxy_for_pods(seaweed, tmp_path_factory.mktemp("proxy")) as proxy:
        code = {"path": str(tmp_path / "repo"), "store": url}
        job = {"image": IMAGE, "command": CHECK, "code": code, "env_vars": proxy.variables}
        yield SimpleNamespace(name=name, url=url, proxy=proxy, job=job)


def test_a_backfill_shares_one_upload_and_no_secret_leaves(store, seaweed, dag_test, kube, monkeypatch):
    monkeypatch.setenv("AIRFLOW__MPI__CODE_STORE", store.job["code"].pop("store"))
    store.proxy.faults += [503, "cut"]

    def tasks():
        first = PyTorchJobOperator(task_id="first", **store.job, clean_pod_policy="None", deferrable=True)
        first >> PyTorchJobOperator(
            task_id="second", **store.job | {"image": "airflow-mpi-nonroot:dev"}, working_dir="/"
        )

    tested = dag_test(tasks, default_args={"backend": "native"})

    assert (tested.xcom("first", "result"), tested.xcom("second", "result")) == (RIGHT, RIGHT)
    (key,) = seaweed.keys(store.name)
    stored = seaweed.client().get_object(Bucket=BUCKET, Key=key)["Body"].read()
    assert key == f"{store.name}/{hashlib.sha256(gzip.decompress(stored)).hexdigest()}.tar.gz"
    assert (tested.log.count("Uploaded the code"), tested.log.count(".tar.gz already")) == (1, 1)
    visible = json.dumps([*map(kube.list, ("jobs", "pods", "configmaps")), tested.xcoms, tested.log])
    visible += kube.log(kube.names("pods")[0], "code")
    assert [text for text in ("Signature", seaweed.secret_key, seaweed.key_id) if text in visible] == []


def test_a_pod_refuses_an_archive_that_was_changed_in_the_store(store, seaweed, start_job, cli, job_file):
    job = store.job | {"kind": "pytorch"}
    name = next(word for word in cli("render", job_file(job)).out.split() if len(word) == 64)
    assert seaweed.keys(store.name) == []
    seaweed.client().put_object(
        Bucket=BUCKET, Key=f"{store.name}/{name}.tar.gz", Body=gzip.compress(b"other")
    )

    run = start_job(job).wait()

    assert run.value["state"] == "Failed"
    assert "the code in the store has been changed" in run.value["failure"]["summary"]


def test_a_store_that_cannot_be_used_creates_nothing(store, seaweed, dag_test, kube, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_WRONG_KEY", seaweed.connection(password="not-the-password"))
    urls = {"key": f"s3://wrong_key@{BUCKET}", "connection": f"s3://misspelt@{BUCKET}", "provider": "oci://b"}

    def tasks():
        for name, url in urls.items():
            MPIJobOperator(task_id=name, **store.job | {"code": store.job["code"] | {"store": url}})

    errors = dag_test(tasks).errors

    assert isinstance(errors["key"], ClusterError) and "PermissionError" in str(errors["key"])
    assert "there is no Airflow connection 'misspelt'" in str(errors["connection"])
    assert isinstance(errors["provider"], InvalidJobError) and "Install the provider" in str(
        errors["provider"]
    )
    assert kube.list("jobs") == []


@pytest.mark.parametrize(
    ("fault", "deferrable"),
    [
        ("expired", True),
        pytest.param("expired", False, marks=matrix),
        pytest.param("deleted", True, marks=matrix),
    ],
)
def test_a_much_later_restart_gets_its_code(store, seaweed, dag_test, kube, gate, fault, deferrable):
    def evict_later():
        try:
            (worker,) = kube.wait_for_pods(1, "worker")
            (launcher,) = kube.wait_for_pods(1, "launcher")
            wait_for(lambda: "began" in kube.log(launcher["metadata"]["name"]), "the program")
            (key,) = seaweed.keys(store.name)
            if fault == "deleted":
                seaweed.client().delete_object(Bucket=BUCKET, Key=key)
            else:
                (secret,) = (name for name in kube.names("secrets") if name.endswith("-code"))
                kube.patch("secrets", secret, {"stringData": {"link": seaweed.expired_link(key)}})
            kube.evict(worker["metadata"]["name"])
            kube.wait_for_end(worker["metadata"]["name"])
        finally:
            gate.open()

    command = f"echo began; {WAIT_IN_SHELL}; {CHECK}"
    job = store.job | {
        "command": command,
        "mounts": gate.mounts,
        "backend": "native",
        "deferrable": deferrable,
    }
    with ThreadPoolExecutor() as pool:
        eviction = pool.submit(evict_later)
        tested = dag_test(MPIJobOperator(task_id="train", **job))

    eviction.result()
    assert (tested.value["result"], tested.value["restarts"]) == (RIGHT, 1)
    assert (
        tested.log.count("Created job") == tested.log.count("Uploaded the code") == 1 + (fault == "deleted")
    )


@matrix
def test_a_store_that_refuses_the_pods_fails_the_job_after_one_new_link(store, start_job):
    store.proxy.faults += [403] * 10

    run = start_job(store.job | {"kind": "pytorch"}).wait()

    assert "cannot get its code from the store" in run.value["failure"]["summary"]
    assert "the store answered 403 to a new link" in run.log


@matrix
def test_an_image_without_python_curl_or_wget_is_told_of_code_image(store, start_job):
    job = store.job | {"image": "airflow-mpi-nopython:dev"}

    assert "name an image that has one in code.image" in start_job(job).wait().log
    assert start_job(job | {"code": job["code"] | {"image": IMAGE}}).wait().value["result"] == RIGHT
