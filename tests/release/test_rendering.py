"""Every example and upstream manifest is rendered as c4185fe rendered it, on every back end."""

import json
import os
import subprocess
import sys

import yaml

from sandbox.layout import CHECKOUT
from tests.release import tasks
from tests.support.manifests import EXAMPLES

TARGETS = [["--backend", "native"], ["--backend", "auto"], ["--backend", "kubeflow"], ["--api-version", "v1"]]
RENDER_ALL = """
import contextlib, io, json, sys
from airflow_mpi_provider.cli.main import main
results = []
for arguments in json.load(sys.stdin):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        results.append((main(["render", *arguments]), output.getvalue()))
json.dump(results, sys.stdout)
"""


def rendered(package_folder, commands):
    output = subprocess.check_output(
        [sys.executable, "-c", RENDER_ALL],
        input=json.dumps(commands).encode(),
        cwd=package_folder,
        env=os.environ | {"PYTHONPATH": str(package_folder)},
        stderr=subprocess.DEVNULL,
    )
    return [
        (code, list(map(comparable, yaml.load_all(text, yaml.CSafeLoader))))
        for code, text in json.loads(output)
    ]


def comparable(manifest):
    """Without what has changed on purpose: our scripts' text, the record's warnings, and a claim's label."""
    metadata = manifest["metadata"]
    if metadata["name"].endswith("-scripts"):
        manifest["data"] = {
            key: manifest["data"].get(key) for key in ("settings.sh", "ssh_config", "hostfile")
        }
    if record := metadata.get("annotations", {}).get("airflow-mpi/record"):
        metadata["annotations"]["airflow-mpi/record"] = json.loads(record) | {"warnings": None}
    if manifest["kind"] == "PersistentVolumeClaim":
        metadata.pop("labels", None)
    return manifest


def test_the_objects_are_the_same(release, tmp_path):
    files = [*EXAMPLES, *sorted((CHECKOUT / "dags").glob("*/*.yaml"))]
    jobs = {"mpi": tasks.MPI, "chainer": tasks.CHAINER, "mxnet": tasks.MXNET, None: tasks.MANIFESTS}
    for kind, cases in jobs.items():
        # The others hold Python objects, or paths that only fit their DAG file.
        for name in cases.keys() - {"arguments", "client_objects", "policies", "local_files", "local_code"}:
            files.append(tmp_path / f"{kind}-{name}.json")
            files[-1].write_text(json.dumps(cases[name] | ({"kind": kind} if kind else {})))
    commands = [[str(file), *target] for file in files for target in TARGETS]

    before, now = rendered(release, commands), rendered(CHECKOUT, commands)

    assert sum(code == 0 for code, _ in before) > len(commands) / 2
    for command, old, new in zip(commands, before, now, strict=True):
        assert new == old, command
