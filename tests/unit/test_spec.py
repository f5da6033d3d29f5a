"""Parameters become a spec, or one error that lists every problem."""

import io
import re
import tarfile
from contextlib import nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kubernetes import client as k8s

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.spec.command_line import literal_ranks
from airflow_mpi_provider.job.spec.pod_options import Role
from airflow_mpi_provider.job.spec.summary import describe
from airflow_mpi_provider.runner.parsing.parse import parse_job, parse_task

BASE = {"image": "trainer", "command": ["python", "train.py"]}


def job(kind="mpi", base_dir=Path("/nowhere"), **params):
    return parse_job(kind, BASE | params, base_dir)


def problems(kind="mpi", **params):
    """Path → text."""
    with pytest.raises(InvalidJobError) as refusal:
        job(kind, **params)
    return dict(line.strip().split(": ", 1) for line in str(refusal.value).splitlines()[1:])


def group(spec, name):
    return next(each for each in spec.groups() if each.name == name)


def texts(group):
    return {name: variable.value for name, variable in group.env_vars.items()}


class TestMerging:
    def test_mappings_merge_by_key_from_defaults_to_task_to_role_to_override(self):
        spec = job(
            "mxnet",
            workers=2,
            job_defaults={"env_vars": dict.fromkeys("ABCDE", "defaults"), "worker": {"labels": {"a": "1"}}},
            env_vars={"B": "task", "C": "task", "D": "task", "E": None},
            worker={
                "env_vars": {"C": "role", "D": "role"},
                "labels": {"b": "2"},
                "overrides": {1: {"env_vars": {"A": None, "D": "override"}}},
            },
        )
        assert texts(group(spec, "server")) == {"A": "defaults", "B": "task", "C": "task", "D": "task"}
        assert texts(group(spec, "worker-0")) == {"A": "defaults", "B": "task", "C": "role", "D": "role"}
        assert texts(group(spec, "worker-1")) == {"B": "task", "C": "role", "D": "override"}
        assert group(spec, "worker-1").labels == {"a": "1", "b": "2"}

    def test_anything_else_is_replaced_whole(self):
        spec = job(
            job_defaults={
                "resources_per_worker": {"cpu": 1, "gpu": 1},
                "pod": {"node_selector": {"zone": "a"}, "tolerations": "all", "host_network": True},
            },
            resources_per_worker={"cpu": 2},
            pod={"node_selector": {"disk": "ssd"}},
            launcher={"tolerations": None},
        )
        launcher, worker = spec.groups()
        assert worker.resources.limits == {"cpu": "2"}
        assert worker.pod.node_selector == {"disk": "ssd"}
        assert worker.pod.host_network
        assert (launcher.pod.tolerations, worker.pod.tolerations) == (None, ({"operator": "Exists"},))

    def test_none_removes_a_default(self):
        spec = job(
            job_defaults={"files": {"/a": {"text": "a"}}, "time_limits": {"run": "1h", "stall": 60}},
            files={"/a": None},
            time_limits={"run": None},
        )
        assert (spec.files, spec.limits.run, spec.limits.stall, spec.limits.start) == ({}, None, 60, 1800)

    def test_keys_are_compared_as_paths(self):
        spec = job(job_defaults={"mounts": {"/data/": {"pvc": "old"}}}, mounts={"/data": {"pvc": "new"}})
        assert group(spec, "worker").mounts["/data"].pvc == "new"

    def test_defaults_for_another_kind_are_passed_over_but_typos_are_not(self):
        assert job("chainer", job_defaults={"workers": 4, "servers": 2}).slots == 1
        assert "did you mean workers?" in problems(job_defaults={"wokers": 4})["wokers"]

    def test_the_launcher_gets_neither_the_workers_resources_nor_their_mounts(self):
        launcher, worker = job(resources_per_worker={"gpu": 4}, mounts={"/d": {"pvc": "d"}}).groups()
        assert (launcher.resources.limits, launcher.mounts, launcher.slots) == ({}, {}, 0)
        assert (worker.resources.gpus, list(worker.mounts), worker.slots) == (4, ["/d"], 4)

    def test_each_chainer_set_has_its_own_slots(self):
        sets = {"gpu": {"replicas": 2, "resources": {"gpu": 4}}, "cpu": {"slots": 3}}
        spec = job("chainer", worker_sets=sets)
        assert [(g.name, g.replicas, g.slots) for g in spec.groups()] == [
            ("master", 1, 1),
            ("worker-gpu", 2, 4),
            ("worker-cpu", 1, 3),
        ]

    def test_an_mxnet_role_with_its_own_command_leaves_the_jobs_args_behind(self):
        spec = job("mxnet", args=["-v"], scheduler={"command": ["wait"]}, server={"args": ["-q"]})
        assert [g.program for g in spec.groups()] == [
            ("wait",),
            ("python", "train.py", "-q"),
            ("python", "train.py", "-v"),
        ]


class TestSpellings:
    @pytest.mark.parametrize(
        ("spelled", "meant"),
        [
            ({"workers": " 4\n"}, {"workers": 4}),
            ({"workers": "4.0"}, {"workers": 4}),
            ({"pod": {"host_network": "True"}}, {"pod": {"host_network": True}}),
            ({"pod": {"rdma": "true"}}, {"pod": {"rdma": "rdma/hca"}}),
            ({"pod": "{'host_network': True}"}, {"pod": {"host_network": True}}),
            ({"env_vars": '{"A": 1}'}, {"env_vars": {"A": "1"}}),
            ({"mounts": {"/d": "{'pvc': 'd'}"}}, {"mounts": {"/d": {"pvc": "d"}}}),
            ({"job_defaults": "{'workers': 2}"}, {"workers": 2}),
            ({"args": "['a b', 1]"}, {"args": ["a b", "1"]}),
            ({"mpirun_args": "-x 'A=b c'"}, {"mpirun_args": ["-x", "A=b c"]}),
            ({"clean_pod_policy": "running"}, {"clean_pod_policy": "Running"}),
            ({"clean_pod_policy": None}, {"clean_pod_policy": "None"}),
            ({"resources_per_worker": {"gpu": "2"}}, {"resources_per_worker": {"nvidia.com/gpu": 2}}),
        ],
    )
    def test_text_that_spells_a_value_is_that_value(self, spelled, meant):
        assert job(**spelled) == job(**meant)

    @pytest.mark.parametrize("span", [93600, "93600", "26h", "1d2h", "1 day 2 hours", "1 day, 2:00:00"])
    def test_time_spans(self, span):
        assert job(time_limits={"run": span}) == job(time_limits={"run": timedelta(hours=26)})

    def test_what_reaches_the_program_stays_text(self):
        spec = job(command="run", args=["{'a': 1}", "$HOME", "007"], env_vars={"J": '{"secret": "x"}'})
        assert spec.program == ("sh", "-c", 'run "$@"', "sh", "{'a': 1}", "$HOME", "007")
        assert texts(group(spec, "worker")) == {"J": '{"secret": "x"}'}

    @pytest.mark.parametrize(
        ("text", "toleration"),
        [
            ("all", {"operator": "Exists"}),
            ("gpu", {"key": "gpu", "operator": "Exists"}),
            ("a=b:NoSchedule", {"key": "a", "operator": "Equal", "value": "b", "effect": "NoSchedule"}),
            ("a=b:NoExecute,Exists", {"key": "a", "operator": "Exists", "effect": "NoExecute"}),
        ],
    )
    def test_tolerations(self, text, toleration):
        assert job(pod={"tolerations": [text]}).pod.tolerations == (toleration,)

    def test_kubernetes_objects_stand_for_their_dicts(self):
        token = k8s.V1EnvVarSource(secret_key_ref=k8s.V1SecretKeySelector(name="s", key="k"))
        spec = job(
            env_vars=[k8s.V1EnvVar(name="A", value="1"), k8s.V1EnvVar(name="T", value_from=token)],
            resources_per_worker=k8s.V1ResourceRequirements(limits={"cpu": "2"}),
            pod={
                "tolerations": [k8s.V1Toleration(key="a", toleration_seconds=5)],
                "image_pull_secrets": [k8s.V1LocalObjectReference(name="registry")],
                "security_context": k8s.V1PodSecurityContext(run_as_user=1000),
            },
        )
        worker = group(spec, "worker")
        assert worker.env_vars["A"].value == "1"
        assert worker.env_vars["T"].source == {"secretKeyRef": {"name": "s", "key": "k"}}
        assert worker.resources.limits == {"cpu": "2"}
        assert worker.pod.tolerations == ({"key": "a", "tolerationSeconds": 5},)
        assert worker.pod.image_pull_secrets == ("registry",)
        assert worker.pod.security_context == {"runAsUser": 1000}


class TestRefusals:
    def test_all_problems_come_together_with_paths_and_suggestions(self):
        found = problems(
            wokers=2,
            pod={"nodeSelector": {}, "tolerations": ["all", "a=b:Sometimes"]},
            mounts={"data": {"pvc": "d"}, "/e": {"pvc": "e", "secret": "e"}},
            resources_per_worker={"memory": "32 gigs"},
            scheduling={"min_available": 1},
        )
        assert found["wokers"] == "unknown key; did you mean workers?"
        assert found["pod.nodeSelector"] == "unknown key; did you mean node_selector?"
        assert set(found) == {
            *("wokers", "pod.nodeSelector", "pod.tolerations[1]", "mounts.data", "mounts./e"),
            *("resources_per_worker.memory", "scheduling.min_available"),
        }

    @pytest.mark.parametrize(
        ("params", "path", "words"),
        [
            ({"workers": 0}, "workers", "greater than or equal to 1"),
            ({"workers": True}, "workers", "whole number"),
            ({"workers": "{{ params.n }}"}, "workers", "whole number"),
            ({"workers": 10_000}, "workers", "10,001 pods, and the limit is 10,000"),
            ({"command": None}, "command", "is required"),
            ({"command": ""}, "command", "must not be empty"),
            ({"command": "python\xa0train.py"}, "command", "non-breaking spaces"),
            ({"command": "a" * 2**18}, "command", "128 KiB"),
            ({"command": "OMP=1 mpirun -np 2 a"}, "command", "launcher="),
            ({"command": ["bash", "-c", "horovodrun a"]}, "command", "must not start horovodrun"),
            ({"launcher": {"command": "mpirun a"}}, "command", "no effect beside launcher.command"),
            ({"workers": 2, "mpirun_args": ["-np", 3]}, "mpirun_args", "3 ranks, but the job has 2 slot"),
            ({"command": None, "launcher": {"command": "cd /a && mpirun -n 2 b"}}, "launcher.command", "2 r"),
            ({"env_vars": {"1A": "x"}}, "env_vars.1A", "not valid"),
            ({"env_vars": {"A": {"secret": "s"}}}, "env_vars.A", '"key"'),
            ({"env_vars": {"A": {"secrt": "s", "key": "k"}}}, "env_vars.A.secrt", "did you mean secret?"),
            ({"env_vars": {"AIRFLOW_MPI_NP": 1}}, "env_vars.AIRFLOW_MPI_NP", "set for you"),
            ({"labels": {"airflow-mpi/job": "x"}}, "labels.airflow-mpi/job", "tracked"),
            ({"labels": {"a": "x y"}}, "labels.a", "annotation"),
            ({"resources_per_worker": {"memory": "512m"}}, "resources_per_worker", '"512Mi"'),
            ({"resources_per_worker": {"memory": 32}}, "resources_per_worker", '"32Gi"'),
            ({"resources_per_worker": {"memory": "32GB"}}, "resources_per_worker.memory", '"32Gi"'),
            ({"resources_per_worker": {"cpu": "500M"}}, "resources_per_worker", '"500m"'),
            ({"resources_per_worker": {"cpu": "0,5"}}, "resources_per_worker.cpu", "comma"),
            ({"pod": {"shm_size": "512m"}}, "pod.shm_size", '"512Mi"'),
            ({"env_vars": {f"A{n}": "" for n in range(10_001)}}, "env_vars", "the limit is 10,000"),
            ({"files": {"/a": {"path": "~nobody99/x"}}}, "files./a", "no file at"),
            ({"files": {"/a": {"path": "/" + "x" * 5000}}}, "files./a", "too long"),
            ({"code": {"path": "~nobody99/x"}}, "code", "no folder at"),
            ({"working_dir": "/" + "x" * 256}, "working_dir", "each name in it 255"),
            ({"resources_per_worker": {"gpu": 0.5}}, "resources_per_worker", "whole number"),
            ({"resources_per_worker": {"gpus": 1}}, "resources_per_worker.gpus", "unknown resource"),
            (
                {"worker": {"resources": {"requests": {"cpu": 2}, "limits": {"cpu": 1}}}},
                "worker.resources",
                "exceed",
            ),
            ({"pod": {"template": {"containers": []}}}, "pod.template.containers", "unknown key"),
            (
                {"pod": {"template": {"spec": {"containers": [{"env": {}}]}}}},
                "pod.template.spec.containers[0].env",
                "list",
            ),
            ({"pod": {"volumes": [{"emptyDir": {}}]}}, "pod.volumes[0].name", "is required"),
            ({"time_limits": {"run": "soon"}}, "time_limits.run", '"2h"'),
            ({"time_limits": {"run": 0}}, "time_limits.run", "None sets no limit"),
            ({"files": {"/a": {"path": "absent"}}}, "files./a", "no file at /nowhere/absent"),
            ({"code": {"git": "https://me:pw@host/repo"}}, "code", "use secret"),
            ({"scheduling": {"volcano_queue": "q"}}, "scheduling.volcano_queue", "volcano"),
        ],
    )
    def test_one_mistake_is_one_problem(self, params, path, words):
        found = problems(**params)
        assert list(found) == [path]
        assert words in found[path]

    def test_limits_are_not_drawn_too_tight(self):
        assert job(workers=9_999).slots == 9_999
        assert job(mpirun_args=["-np", 8, "--oversubscribe"]).processes == 8
        assert job(resources_per_worker={"cpu": 448, "memory": "1.1Gi"}, pod={"shm_size": "1M"})
        assert len(job(args=["f"] * 20_000).args) == 20_000

    def test_an_override_beyond_the_last_index(self):
        assert list(problems("mxnet", workers=2, worker={"overrides": {2: {}}})) == ["worker.overrides.2"]

    def test_problems_of_task_options_come_with_the_jobs(self):
        with pytest.raises(InvalidJobError, match=re.compile("workers: .*wait: ", re.DOTALL)):
            parse_task("mpi", BASE | {"workers": "x", "wait": "perhaps"}, Path())

    @settings(derandomize=True, max_examples=150, deadline=None, database=None)
    @given(st.data())
    def test_no_input_causes_any_other_error(self, data):
        kind = data.draw(st.sampled_from(list(FRAMEWORKS)))
        nested = [
            *Role.model_fields,
            "overrides",
            "limits",
            "spec",
            "containers",
            "cpu",
            "/a",
            "0",
            1,
            "text",
        ]
        values = st.recursive(
            st.none() | st.booleans() | st.integers() | st.floats() | st.text("1a/{[", max_size=3),
            lambda inner: (
                st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(nested), inner, max_size=2)
            ),
            max_leaves=5,
        )
        names = st.sampled_from([*FRAMEWORKS[kind].spec.model_fields, "job_defaults"]).filter("kind".__ne__)
        with suppress(InvalidJobError):
            spec = job(kind, **data.draw(st.dictionaries(names, values, max_size=2)))
            assert describe(spec).startswith("Size: ")
            assert spec.digest()


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        (["mpirun", "-np", "4", "a"], 4),
        (["/opt/bin/mpiexec.hydra", "-n", "4", "a"], 4),
        (["sh", "-c", "pip install x\nmpirun --np=4 \\\n a\n"], 4),
        ("horovodrun -np $N python a.py", None),
        ("mpirun python a.py -n 4", None),
        ("mpirun ./solver -n 4", None),
        ("python a.py -n 4", None),
        ("mpirun -x BASH_ENV=/opt/env.sh -np 2", 2),
        ("mpirun --mca plm_rsh_agent ./ssh.sh -wdir ./run --hostfile ./hosts -np 2 a", 2),
        ("mpirun -genv PY /usr/bin/python3 -genv A=b -n 2 a", 2),
        ("mpirun $OPTIONS --bind-to none --new-flag -np 2 a", 2),
        ("mpirun /opt/bench -n 1000", None),
        ("mpirun --allow-run-as-root --mca btl self bench -n 1000", None),
        ("horovodrun --gloo train -np 8", None),
    ],
)
def test_literal_ranks(line, ranks):
    assert literal_ranks(line) == ranks


def test_totals_of_polyaxons_case():
    def amounts(**pairs):
        sides = zip(("requests", "limits"), zip(*pairs.values(), strict=True), strict=True)
        return {"resources": {side: dict(zip(pairs, values, strict=True)) for side, values in sides}}

    spec = job(
        "mxnet",
        workers=5,
        servers=10,
        scheduler=amounts(cpu=(1, 2)),
        worker=amounts(cpu=(3, 3), memory=["256Mi"] * 2) | {"overrides": {3: amounts(memory=["300Mi"] * 2)}},
        server=amounts(cpu=(2, 4)) | {"overrides": {"9": amounts(memory=("512Mi", "1024Mi"))}},
    )
    assert describe(spec) == (
        "Size: 16 pods (1 scheduler, 10 servers, 5 workers). "
        "Total requests/limits: CPU 31/50, memory 1836Mi/2348Mi, no GPUs."
    )


def test_totals_keep_their_units():
    spec = job(workers=3, resources_per_worker={"cpu": "500m", "memory": "512Mi", "gpu": 2})
    assert describe(spec).endswith(
        "6 slots. Total requests/limits: CPU 1.5/1.5, memory 1536Mi/1536Mi, 6 GPUs."
    )


class TestFilesAndCode:
    @pytest.mark.parametrize(
        ("name", "first", "command", "refused"),
        [
            ("run.sh", "cd /app", "bash /app/run.sh", True),
            ("run", "#!/bin/sh", ["/app/run"], True),
            ("train.py", "#!/usr/bin/env python3", "cd /app && ./train.py", True),
            ("train.py", "#!/usr/bin/env python3", "python3 /app/train.py", False),
            ("data.csv", "a,b", "train /app/data.csv", False),
        ],
    )
    def test_windows_line_ends_are_refused_where_they_stop_a_script(
        self, tmp_path, name, first, command, refused
    ):
        (tmp_path / name).write_bytes(f"{first}\r\nmore\r\n".encode())
        for way in ({"files": {f"/app/{name}": {"path": name}}}, {"code": {"path": "."}}):
            with pytest.raises(InvalidJobError, match=f"{name}: has Windows") if refused else nullcontext():
                assert job(base_dir=tmp_path, command=command, **way).digest()

    @pytest.mark.parametrize(
        ("count", "size", "words"),
        [
            (5001, 0, "more than 5,000 files.*venv/"),
            (21, 2**20, r"more than 20 MiB.*venv/ \(22,020,096 bytes"),
            (1, 2**20, r"900 KiB.*venv/0 \(1,048,576 bytes"),
        ],
    )
    def test_a_large_folder_is_told_its_limit_and_its_largest_entries(self, tmp_path, count, size, words):
        (tmp_path / "venv").mkdir()
        (tmp_path / "train.py").write_text("pass")
        for index in range(count):
            (tmp_path / "venv" / str(index)).write_bytes(Random(index).randbytes(size))
        assert re.search(words, problems(code={"path": tmp_path})["code"])


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({"priority_class": "high"}, {"kueue": "gpus", "priority_class": "high"}),
        ("{'priority_class': 'high'}", {"kueue": "gpus", "priority_class": "high"}),
        ({"kueue": "spot"}, {"kueue": "spot"}),
        ({"kueue": None}, {}),
    ],
)
def test_scheduling_merges_by_key_and_resources_are_replaced_whole(own, expected):
    defaults = {"scheduling": {"kueue": "gpus"}, "resources_per_worker": {"gpu": 8}}
    spec = job(job_defaults=defaults, scheduling=own, resources_per_worker={"cpu": 1})
    assert spec.scheduling.model_dump(exclude_none=True) == expected
    assert spec.resources_per_worker.limits == {"cpu": "1"}


class TestDigest:
    def test_it_follows_the_job_and_not_its_spelling_or_back_end(self):
        assert job(workers="2", backend="native").digest() == job(workers=2, max_restarts=3).digest()
        assert job(workers=2).digest() != job(workers=3).digest()

    def test_it_follows_the_content_of_local_code_and_not_its_place(self, tmp_path):
        def with_file(folder, content):
            (tmp_path / folder / ".git").mkdir(parents=True)
            (tmp_path / folder / ".git" / "config").write_text(folder)
            (tmp_path / folder / "train.py").write_text(content)
            return job(base_dir=tmp_path, code={"path": folder})

        first = with_file("a", "1")
        moved = with_file("b", "1")
        edited = with_file("c", "2")
        assert first.digest() == moved.digest() != edited.digest()
        with tarfile.open(fileobj=io.BytesIO(first.code.archive.compressed)) as archive:
            assert archive.getnames() == ["train.py"]
