"""docker-compose.yaml without a Docker engine: Compose checks it, and its commands run as processes."""

import json
import os
import re
import sys
from contextlib import closing
from pathlib import Path

import httpx
import psycopg2
import pytest

from sandbox import airflow_home, images
from sandbox.airflow import Airflow
from sandbox.layout import CHECKOUT, LOOPBACK
from sandbox.system import run
from tests.support.jobs import IMAGE
from tests.support.kube import wait_for
from tests.support.postgres import postgres
from tests.support.programs import from_conda

pytestmark = pytest.mark.xdist_group("compose")
COMPONENTS = ("api-server", "scheduler", "dag-processor", "triggerer")
ON_THIS_MACHINE = {
    "api.host": LOOPBACK,
    "core.hostname_callable": "loopback.hostname",
    "core.dagbag_import_timeout": 300,
    "dag_processor.dag_file_processor_timeout": 360,
    "workers.execution_api_timeout": 60,
}


@pytest.fixture(scope="module")
def services():
    """As ``docker compose config`` resolves them; it fails on a file that is not valid."""
    command = (from_conda("docker-compose") / "docker-compose", "config", "--format", "json")
    return json.loads(run(*command, cwd=CHECKOUT, env={"PATH": os.defpath}))["services"]


class Containers:
    """Puts folders in place of a service's volumes, and what it is told in place of other names."""

    def __init__(self, services, folder, names):
        self._services, self._folder, self._names = services, folder, names

    def volume(self, name):
        (self._folder / name).mkdir(exist_ok=True)
        return self._folder / name

    def translate(self, service, text):
        names = self._names | {
            mount["target"]: mount["source"] if mount["type"] == "bind" else str(self.volume(mount["source"]))
            for mount in self._services[service]["volumes"]
        }
        return re.sub("|".join(map(re.escape, names)), lambda match: names[match.group()], text)

    def environment(self, service):
        return {
            name: self.translate(service, text)
            for name, text in self._services[service]["environment"].items()
        }

    def command(self, service):
        return [self.translate(service, word) for word in self._services[service]["command"]]


@pytest.fixture
def database(tmp_path):
    """The address of a PostgreSQL, and a cursor of its superuser."""
    with postgres(tmp_path / "database") as url:
        connection = psycopg2.connect(url.replace("+psycopg2", ""))
        connection.autocommit = True
        with closing(connection):
            yield f"{LOOPBACK}:{connection.info.port}", connection.cursor()


def test_only_the_ui_is_published_and_only_on_loopback(services):
    published = [(name, port["host_ip"]) for name, each in services.items() for port in each.get("ports", [])]
    assert published == [("api-server", LOOPBACK)]


def test_what_the_services_are_built_from_exists(services):
    for service in services.values():
        if build := service.get("build"):
            assert Path(build["context"], build["dockerfile"]).is_file()
        for mount in service["volumes"]:
            assert mount["type"] == "volume" or (Path(mount["source"]).is_dir() and mount["read_only"])


def test_secrets_are_generated_once_for_each_deployment(services, tmp_path_factory):
    def generate(containers):
        run(sys.executable, *containers.command("secrets")[1:])
        return {file.name: file.read_text() for file in containers.volume("secrets").iterdir()}

    one, other = (Containers(services, tmp_path_factory.mktemp("volumes"), {}) for _ in range(2))
    first = generate(one)
    assert generate(one) == first
    shared = set("\n".join(first.values()).splitlines()) & set(
        "\n".join(generate(other).values()).splitlines()
    )
    assert all(line.startswith("[") for line in shared if line)
    assert not any(file.stat().st_mode & 0o007 for file in one.volume("secrets").iterdir())


@pytest.mark.matrix
@pytest.mark.timeout(1200)
def test_its_commands_and_settings_run_the_demo_on_postgresql(services, database, kube, run_demo, tmp_path):
    airflow, (database_address, cursor) = Airflow(tmp_path), database
    address = airflow.url.removeprefix("http://")
    names = {
        "postgres:5432": database_address,
        "api-server:8080": address,
        "localhost:8080": address,
        "//k3s:": f"//{LOOPBACK}:",
        '"default"': json.dumps(kube.namespace),
    }
    containers = Containers(services, tmp_path, names)
    run(sys.executable, *containers.command("secrets")[1:])

    # What the images of PostgreSQL and k3s do by themselves.
    wanted = containers.environment("postgres")
    password = Path(wanted["POSTGRES_PASSWORD_FILE"]).read_text()
    cursor.execute(f"ALTER USER {wanted['POSTGRES_USER']} PASSWORD %s", [password])
    cursor.execute(f"CREATE DATABASE {wanted['POSTGRES_DB']}")
    (containers.volume("k3s-config") / "k3s").mkdir()
    kube.write_kubeconfig(containers.volume("k3s-config") / "k3s/k3s.yaml")
    run(*containers.command("connect"))

    # `Airflow` runs these commands, with --skip-serve-logs, since log servers listen on every interface.
    for name in COMPONENTS:
        assert containers.command(name) == [name]
        assert containers.environment(name) == containers.environment("migrate")
    environment = airflow_home.environment(
        tmp_path, ON_THIS_MACHINE | {"api.port": address.partition(":")[2]}
    )
    airflow.environment = environment | containers.environment("migrate")
    airflow.passwords = json.loads((containers.volume("secrets") / "passwords.json").read_text())
    airflow.cli(*containers.command("migrate"))
    with airflow:
        health_url = containers.translate("api-server", services["api-server"]["healthcheck"]["test"][-1])
        assert httpx.get(health_url, timeout=120, trust_env=False).is_success
        run_demo(airflow)
        cursor.execute("SELECT count(*) FROM pg_stat_activity WHERE datname = %s", [wanted["POSTGRES_DB"]])
        assert cursor.fetchone()[0] >= len(COMPONENTS)


@pytest.mark.matrix
@pytest.mark.timeout(900)
def test_the_demo_image_packs_itself_into_one_that_runs_jobs(services, kube, run_job, tmp_path):
    """In a pod instead of a Docker container, and imported by the sandbox's containerd instead of k3s's."""
    service, copy = services["demo-image"], "airflow-mpi-packed:dev"
    folders = {
        mount["target"]: mount["source"] if mount["type"] == "bind" else tmp_path
        for mount in service["volumes"]
    }
    container = {
        "name": "pack",
        "image": IMAGE,
        "command": [copy if word == IMAGE else word for word in service["command"]],
        "volumeMounts": [{"name": target[1:], "mountPath": target} for target in folders],
    }
    volumes = [{"name": target[1:], "hostPath": {"path": str(source)}} for target, source in folders.items()]
    kube.add("Pod", "pack", spec={"restartPolicy": "Never", "containers": [container], "volumes": volumes})
    wait_for(lambda: kube.pods(phase="Succeeded") or kube.pods(phase="Failed"), "the archive", timeout=360)
    assert kube.pods(phase="Succeeded"), kube.log("pack")

    (archive,) = tmp_path.glob("*.tar")
    images.import_archive(archive)
    archive.unlink()
    program = "from mpi4py import MPI; print(f'::result::{MPI.COMM_WORLD.allreduce(1)}')"
    finished = run_job({"image": copy, "workers": 2, "command": ["python", "-c", program]})
    assert finished.value["result"] == 2, finished
