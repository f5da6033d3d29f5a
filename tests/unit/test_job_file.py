"""Job files as people save them."""

import json
import re

import pytest
import yaml

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.job.spec.pod_options import Mount
from airflow_mpi_provider.runner.parsing.job_file import load_job_file
from airflow_mpi_provider.runner.parsing.parse import parse_job
from tests.support.manifests import config_map, mpi_job, role

JOB = {"kind": "mpi", "image": "trainer", "command": ["echo", "größe 🙂"], "workers": 2}
TEXT = yaml.safe_dump(JOB, allow_unicode=True)


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "job.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_job_file(path)

    return load


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        f"# comment\n---\n{TEXT}---\n# nothing more\n",
        json.dumps(JOB, indent="\t"),
        json.dumps(JOB).encode("utf-8-sig"),
        json.dumps({"$schema": "job.schema.json"} | JOB).encode("utf-16"),
    ],
    ids=["plain", "bom", "utf-16", "crlf", "empty-documents", "json-tabs", "json-bom", "json-utf-16"],
)
def test_every_way_of_saving_gives_the_same_parameters(load, content):
    assert load(content) == JOB


def test_windows_line_ends_do_not_reach_a_script(load):
    assert load("kind: mpi\r\nsetup: |\r\n  one\r\n  two\r\n")["setup"] == "one\ntwo\n"


def test_own_keys_beat_merged_ones_and_earlier_merges_beat_later(load):
    loaded = load("x-a: &a {image: a, workers: 1}\nx-b: &b {image: b, shell: bash}\nworkers: 3\n<<: [*a, *b]")
    assert loaded == {"image": "a", "workers": 3, "shell": "bash"}


@pytest.fixture
def parse(load, tmp_path):
    return lambda content: parse_job(None, load(content), tmp_path)


def test_a_text_field_keeps_its_spelling_and_any_other_its_meaning(parse):
    spec = parse(
        "kind: mpi\nimage: 1.0\ncommand: true\nworkers: &n 010\n"
        "args: [1.10, 007, no, 2024-01-31, 12:30, 1_000, *n]\n"
        "env_vars: {DEBUG: on, NO: 0.50, GONE: null}\n"
        "mounts: {/a: {pvc: 007, sub_path: 2026_01_02, read_only: yes}}\n"
        "resources_per_worker: {cpu: 0.50}\n"
        "pod:\n"
        "  rdma: yes\n"
        "  security_context: {runAsUser: 01000, runAsNonRoot: true}\n"
        "  volumes: [{name: v, secret: {secretName: 1.10, defaultMode: 0400}}]\n"
    )
    worker = spec.groups()[1]
    assert (spec.workers, spec.command, worker.resources.limits) == (10, "true", {"cpu": "0.5"})
    assert spec.args == ("1.10", "007", "no", "2024-01-31", "12:30", "1_000", "010")
    assert {name: each.value for name, each in worker.env_vars.items()} == {"DEBUG": "on", "NO": "0.50"}
    assert spec.mounts["/a"] == Mount(pvc="007", sub_path="2026_01_02", read_only=True)
    assert spec.pod.rdma == "rdma/hca"
    assert json.dumps(spec.pod.security_context) == '{"runAsUser": 1000, "runAsNonRoot": true}'
    assert spec.pod.volumes == ({"name": "v", "secret": {"secretName": "1.10", "defaultMode": 0o400}},)


def test_json_keeps_its_spelling_too_in_a_file_and_in_a_parameter(parse, tmp_path):
    words = "[1.10, 1e3, true]"
    from_file = parse(f'{{"kind": "mpi", "image": "i", "command": "a", "args": {words}}}')
    from_text = parse_job("mpi", {"image": "i", "command": "a", "args": words}, tmp_path)
    assert from_file.args == from_text.args == ("1.10", "1e3", "true")


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
def test_a_manifest_and_its_extra_objects_keep_their_spelling(parse, dump):
    def objects(text):
        container = {
            "command": ["mpirun", text],
            "env": [{"name": "A", "value": text}],
            "volumeMounts": [{"name": "v", "mountPath": "/v", "subPath": text, "readOnly": True}],
            "readinessProbe": {"tcpSocket": {"port": 22}, "exec": {"command": [text]}},
        }
        volume = {"name": "v", "persistentVolumeClaim": {"claimName": text}}
        launcher = role("a", 1, {"volumes": [volume]}, **container)
        claim = {"storageClassName": text, "resources": {"requests": {"storage": 1000}}}
        return [
            mpi_job(launcher=launcher, runPolicy={"schedulingPolicy": {"queue": text}}),
            config_map(version=text) | {"immutable": True},
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": text}, "spec": claim},
            {"apiVersion": "a.example/v1", "kind": "Own", "metadata": {"name": text}, "spec": {"size": 2}},
        ]

    origin = parse(re.sub('"?UNQUOTED"?', "1.10", dump(objects("UNQUOTED")))).manifest
    assert json.dumps([origin.job, *origin.extra_objects], sort_keys=True) == json.dumps(
        objects("1.10"), sort_keys=True
    )


def test_kubernetes_objects_become_the_manifest_parameter(load):
    loaded = load("apiVersion: v1\nkind: ConfigMap\n---\n---\napiVersion: kubeflow.org/v1\nkind: MPIJob\n")
    assert [document["kind"] for document in loaded["manifest"]] == ["ConfigMap", "MPIJob"]


def _laughs(pattern):
    return "a0: &a0 {k: v}\n" + "".join(
        f"a{n}: &a{n} " + pattern.format(", ".join([f"*a{n - 1}"] * 9)) + "\n" for n in range(1, 40)
    )


REFUSED = {
    "empty": ("# nothing\n", "is empty"),
    "list": ("- 1\n", "does not hold a mapping"),
    "two-jobs": (f"{TEXT}---\n{TEXT}", "2 documents"),
    "duplicate": ("kind: mpi\nworkers: 1\nworkers: 2\n", "line 3: the key 'workers' is given twice"),
    "json-duplicate": ('{"workers": 1, "workers": 2}', "the key 'workers' is given twice"),
    "tab": ("pod:\n\tshm_size: 1Gi\n", "line 2, .* not tabs"),
    "web-page": ("kind:\xa0mpi\nworkers: 2\n", "non-breaking spaces"),
    "unclosed": ("kind: mpi\nargs: [a\nworkers: 2\n", r"flow sequence \(line 2\)"),
    "jinja": ("workers: {{ params.n }}\n", "line 1: .* quotes"),
    "tag": ("image: !!python/name:os.getcwd\n", "line 1: the tag"),
    "wrong-tag": ("workers: !!bool maybe\n", "not a valid bool"),
    "latin-1": (b"image: gr\xf6\xdfe\n", "UTF-8"),
    "cycle": ("a: &a [*a]\n", r"alias \*a"),
    "deep-json": ("[" * 100_000, "nested too deeply"),
    "deep-valid-json": ('{"a": ' * 600 + "1" + "}" * 600, "nested too deeply"),
    "decimal-comma": ("resources_per_worker: {cpu: 0,5}\n", "line 1: the comma"),
    "comma-in-text": ("env_vars: {A: hello, world}\n", "line 1: the comma"),
    "deep-yaml": ("a: " + "[" * 200 + "]" * 200, "nested too deeply"),
    "large": ("#" * (5 * 2**20 + 1), "larger than 5 MB"),
    "aliases": (_laughs("[{}]"), "aliases expand"),
    "merges": (_laughs("{{<<: [{}]}}"), "aliases expand"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(load, case):
    content, cause = REFUSED[case]
    with pytest.raises(InvalidJobError, match=rf"job\.yaml.*{cause}"):
        load(content)


def test_a_syntax_error_quotes_nothing_from_the_file(load):
    with pytest.raises(InvalidJobError) as refusal:
        load("stringData:\n  token: hunter2: x\n")
    assert "line 2" in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(("name", "cause"), [("absent.yaml", "No such file"), (".", "Is a directory")])
def test_a_path_that_is_no_file(tmp_path, name, cause):
    with pytest.raises(InvalidJobError, match=cause):
        load_job_file(tmp_path / name)
