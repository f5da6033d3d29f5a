"""Job files as people save them."""

import json

import pytest
import yaml

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.spec.job_file import load_job_file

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


def test_what_reaches_a_program_keeps_its_spelling(load):
    loaded = load(
        "workers: &n 2\n"
        "args: [1.10, 007, no, 2024-01-31, 12:30, 1_000, *n]\n"
        "env_vars: {DEBUG: on, NO: 0.50, GONE: null}\n"
        "pod: {host_network: yes, volumes: [{secret: {defaultMode: 0400}}]}\n"
        "time_limits: {run: 1:30}\n"
    )
    assert loaded == {
        "workers": 2,
        "args": ["1.10", "007", "no", "2024-01-31", "12:30", "1_000", "2"],
        "env_vars": {"DEBUG": "on", "NO": "0.50", "GONE": None},
        "pod": {"host_network": True, "volumes": [{"secret": {"defaultMode": 0o400}}]},
        "time_limits": {"run": "1:30"},
    }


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
