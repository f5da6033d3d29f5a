"""A manifest's pods see what their controller gives them. A controller that runs confirms these values."""

import json
import re

import pytest

from tests.support.manifests import FAULTS, IMAGE, field, mpi_job, mx_job, pytorch_job, role
from tests.support.matrix import usually

PREFIX = "training.kubeflow.org/"
# It prints what its pod sees. Its arguments are words to report, of which those after "--" are host names.
PROBE = """
import json, os, pathlib, socket, sys, time
def read(path):
    return pathlib.Path(path).read_text() if os.path.exists(path) else None
def resolves(name):
    while True:
        try:
            return bool(socket.gethostbyname(name))
        except OSError:
            if time.time() > end:
                return False
            time.sleep(1)
end, words = time.time() + int(os.environ["PATIENCE"]), sys.argv[1:]
while os.path.exists("/shared") and not read("/shared/sidecar"):
    time.sleep(0.1)
print("VIEW", json.dumps({
    "host": socket.gethostname(),
    "words": words[: words.index("--")],
    "unresolved": [name for name in words[words.index("--") + 1 :] if not resolves(name)],
    "env": dict(os.environ),
    "files": {name: read(name) for name in ("/pod/labels", "/pod/name", "/shared/sidecar", "/shared/init")},
}), flush=True)
time.sleep(max(0, end - time.time()))
"""
SHARED = {"name": "shared", "mountPath": "/shared"}
ABOUT_POD = {"name": "pod", "mountPath": "/pod"}
VOLUMES = [
    {"name": "shared", "emptyDir": {}},
    {
        "name": "pod",
        "downwardAPI": {
            "items": [
                {"path": "labels", "fieldRef": {"fieldPath": "metadata.labels"}},
                {"path": "name", "fieldRef": {"fieldPath": "metadata.name"}},
            ]
        },
    },
]


def probe(*words, peers=()):
    return ["python3", "-c", PROBE, *words, "--", *peers]


def patience(backend):
    """Under a controller DNS may deny the master's name for 30 s, and then the workers' names for as long."""
    return {"name": "PATIENCE", "value": "80" if backend == "kubeflow" else "0"}


def writer(name, text, *variables):
    """A container that leaves a text for the probe."""
    script = f'printf %s "$0" >/shared/{name}; sleep ${{PATIENCE:-0}}'
    container = {"name": name, "image": IMAGE, "command": ["sh", "-c", script, text]}
    return container | {"env": list(variables), "volumeMounts": [SHARED]}


def with_sidecar(job, text, backend):
    """It stays as long as the probe, since a controller's Services list only pods that are ready."""
    (roles,) = (value for key, value in job["spec"].items() if key.endswith("ReplicaSpecs"))
    for each in roles.values():
        each["template"]["spec"]["containers"].append(writer("sidecar", text, patience(backend)))
    return job


def views(finished):
    """Each pod's view by the end of its host name. The run's name is replaced by the manifest's."""
    assert finished.code == 0, finished
    name = re.match(r"old-\w{10}-0", finished.value["name"])[0]
    found = [json.loads(text) for text in re.findall(r"VIEW (.*)", finished.log.replace(name, "old"))]
    return {view["host"].removeprefix("old-"): view for view in found}


def labels(view):
    pairs = re.findall(rf'{PREFIX}(.*)="(.*)"', view["files"]["/pod/labels"])
    return dict(pairs)


def variables(view, names):
    return {name: view["env"].get(name) for name in names}


@pytest.mark.kind("pytorch")
def test_a_master_and_its_workers(run_job, backend, kube):
    index = field("INDEX", f"metadata.labels['{PREFIX}replica-index']")
    own = [{"name": "RANK", "value": "9"}, {"name": "EARLIER", "value": "$(RANK) $(WORLD_SIZE)"}]
    peers = [
        f"$(MASTER_ADDR).{kube.namespace}.svc.cluster.local",
        f"old-worker-1.{kube.namespace}.svc",
        f"old-worker-0.{kube.namespace}",
        "$(JOB)-worker-1",
        "$(POD)",
    ]
    names = [field("POD", "metadata.name"), field("JOB", f"metadata.labels['{PREFIX}job-name']")]
    job = pytorch_job(
        probe("$(RANK)", "$(WORLD_SIZE)", peers=peers),
        {"Master": 1, "Worker": 2},
        container={"env": [patience(backend), *own, *names], "volumeMounts": [SHARED, ABOUT_POD]},
        pod={"volumes": VOLUMES, "initContainers": [writer("init", "$(INDEX) $(RANK)", index)]},
        nprocPerNode="2",
    )

    seen = views(run_job(with_sidecar(job, "$(RANK) $(MASTER_ADDR)", backend), backend))

    assert sorted(seen) == ["master-0", "worker-0", "worker-1"]
    for rank, (host, view) in enumerate(sorted(seen.items())):
        kind, index = host.split("-")
        expected = {
            "RANK": str(rank),
            "PET_NODE_RANK": str(rank),
            "PET_NNODES": "3",
            "PET_NPROC_PER_NODE": "2",
            "MASTER_ADDR": "old-master-0",
            "PET_MASTER_PORT": "23456",
            "POD": f"old-{host}",
            "EARLIER": "9 $(WORLD_SIZE)",
        }
        assert variables(view, expected) == expected
        assert (view["words"], view["unresolved"]) == ([str(rank), "6"], [])
        assert view["files"]["/pod/name"] == f"old-{host}"
        assert view["files"]["/shared/sidecar"] == f"{rank} old-master-0"
        assert view["files"]["/shared/init"] == f"{index} $(RANK)"
        assert labels(view) == {
            "job-name": "old",
            "operator-name": "pytorchjob-controller",
            "replica-type": kind,
            "replica-index": index,
        } | ({"job-role": "master"} if kind == "master" else {})


@pytest.mark.kind("pytorch")
def test_elastic_workers_without_a_master(run_job, backend):
    own = [patience(backend), {"name": "MASTER_ADDR", "value": "old-worker-1"}]
    job = pytorch_job(
        probe(peers=["old-worker-0", "$(MASTER_ADDR)"]),
        {"Worker": 2},
        container={"env": own, "volumeMounts": [ABOUT_POD]},
        pod={"volumes": VOLUMES},
        elasticPolicy={"minReplicas": 1, "maxReplicas": 3, "rdzvHost": "old-worker-1", "nProcPerNode": 4},
    )

    seen = views(run_job(job, backend))

    expected = {
        "MASTER_ADDR": "old-worker-1",
        "PET_RDZV_ENDPOINT": "old-worker-1:23456",
        "PET_RDZV_BACKEND": "c10d",
        "PET_NNODES": "1:3",
        "PET_NPROC_PER_NODE": "4",
    }
    assert {host: variables(view, expected) for host, view in seen.items()} == {
        "worker-0": expected,
        "worker-1": expected,
    }
    assert [view["unresolved"] for view in seen.values()] == [[], []]
    assert labels(seen["worker-0"]).items() >= {"replica-type": "worker", "job-role": "master"}.items()
    assert [labels(seen[host])["replica-index"] for host in sorted(seen)] == ["0", "1"]


@pytest.mark.kind("mxnet")
@pytest.mark.parametrize("reads_labels", usually([False], [False, True]))
def test_an_mxjobs_roles(run_job, backend, kube, reads_labels):
    """Pods that read their labels get a Job each, and the others share an Indexed Job."""
    peers = [
        f"$(DMLC_PS_ROOT_URI).{kube.namespace}.svc",
        f"old-server-1.{kube.namespace}.svc",
        "old-worker-1",
    ]
    pod = {"volumes": VOLUMES if reads_labels else VOLUMES[:1]}
    container = {
        "command": probe("$(DMLC_ROLE)", "$(DMLC_WORKER_ID)", peers=peers),
        "env": [patience(backend)],
        "volumeMounts": [SHARED, ABOUT_POD] if reads_labels else [SHARED],
    }
    sizes = {"Scheduler": 1, "Server": 2, "Worker": 2}
    job = mx_job(roles={name: role("mxnet", count, pod, **container) for name, count in sizes.items()})

    seen = views(run_job(with_sidecar(job, "$(MX_CONFIG)", backend), backend))

    cluster = {
        name.lower(): [{"url": f"old-{name.lower()}-{index}", "port": 9091} for index in range(count)]
        for name, count in sizes.items()
    }
    # The servers' output is no part of a job's log.
    assert sorted(seen) == ["scheduler-0", "worker-0", "worker-1"]
    for host, view in seen.items():
        kind, index = host.split("-")
        assert view["words"] == [kind, index if kind == "worker" else "$(DMLC_WORKER_ID)"]
        assert (view["env"]["DMLC_PS_ROOT_URI"], view["unresolved"]) == ("old-scheduler-0", [])
        assert json.loads(view["files"]["/shared/sidecar"]) == {
            "cluster": cluster,
            "labels": dict.fromkeys(cluster, ""),
            "task": {"type": kind, "index": int(index)},
        }
        if reads_labels:
            common = {"job-name": "old", "operator-name": "mxjob-controller"}
            assert labels(view) == common | {"replica-type": kind, "replica-index": index}


def served(kube, backend, version):
    if backend == "kubeflow" and kube.serves("mpijobs") != version:
        pytest.skip("The other version of MPIJob runs in the sandbox.")


def mpi_container(backend, **fields):
    return {"env": [patience(backend), field("POD", "metadata.name")], "volumeMounts": [ABOUT_POD]} | fields


def test_an_mpijob_whose_launcher_is_a_worker(run_job, backend, kube):
    served(kube, backend, "v2beta1")
    options = "-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR"
    line = f"""
        python3 -c "$0" -- old-worker-1.old old.{kube.namespace}.svc
        for i in 0 1; do
            until ssh {options} old-worker-$i.old cat /tmp/view; do sleep 1; done
        done
    """
    launcher = mpi_container(backend, command=["bash", "-ec", line, PROBE])
    launcher["env"].append({"name": "OMPI_MCA_orte_set_default_slots", "value": "9"})
    sshd = "/usr/sbin/sshd -De -f /dev/null -h /root/.ssh/id_rsa -o StrictModes=no"
    line = f'python3 -c "$0" -- >/tmp/view; mkdir -p /run/sshd; exec {sshd}'
    worker = mpi_container(backend, command=["bash", "-ec", line, PROBE])
    job = mpi_job(
        launcher=role("a", 1, {"volumes": VOLUMES}, **launcher),
        worker=role("a", 2, {"volumes": VOLUMES}, **worker),
        runLauncherAsWorker=True,
        slotsPerWorker=2,
    )

    seen = views(run_job(job, backend))

    assert sorted(seen) == ["launcher", "worker-0", "worker-1"]
    for index, (host, view) in enumerate(sorted(seen.items())):
        kind = host.partition("-")[0]
        common = {"job-name": "old", "operator-name": "mpi-operator"}
        assert labels(view) == common | {"job-role": kind, "replica-index": str(index)}
        assert (view["env"]["K_MPI_JOB_ROLE"], view["unresolved"]) == (kind, [])
    assert seen["worker-1"]["env"]["POD"] == "old-worker-1"
    expected = {"OMPI_MCA_orte_set_default_slots": "2", "OMPI_MCA_plm_rsh_args": "-o ConnectionAttempts=10"}
    assert variables(seen["launcher"], expected) == expected


@pytest.mark.matrix
def test_the_launcher_of_an_mpijob_v1(run_job, backend, kube):
    served(kube, backend, "v1")
    line = """
        until [ "$(/etc/mpi/discover_hosts.sh | wc -l)" = 2 ]; do sleep 1; done
        python3 -c "$0" "$(cat /etc/mpi/hostfile)" "$(/etc/mpi/discover_hosts.sh)" --
    """
    launcher = mpi_container("native", command=["bash", "-ec", line, PROBE])
    job = mpi_job("v1", role("a", 1, {"volumes": VOLUMES}, **launcher), slotsPerWorker=3)

    view = views(run_job(job, backend))["launcher"]

    assert view["words"] == ["old-worker-0 slots=3\nold-worker-1 slots=3", "old-worker-0:3\nold-worker-1:3"]
    assert view["env"]["POD"] == "old-launcher"
    common = {"job-name": "old", "operator-name": "mpijob-controller"}
    assert labels(view) == common | {"replica-type": "launcher", "job-role": "master"}


TRAINED = [r"rank=0 world=2 sum=2 host=.*-worker-0", r"rank=1 world=2 sum=2 host=.*-worker-1"]


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("rank-substitution", [f"shard {rank} of 3" for rank in range(3)]),
        ("worker-only-worker-0", [r"host=.*-worker-0 last=0 .*", r"host=.*-worker-1 last=1 .*", *TRAINED]),
        ("replica-index-label", [r"index=\[0\] .*-worker-0", r"index=\[1\] .*-worker-1", *TRAINED]),
        ("master-addr-suffix", [r".*-master-0\.[\w-]+\.svc\.cluster\.local [\d.]+"] * 2),
        ("auto-nproc", ["rank 0 of 2", "rank 1 of 2"]),
    ],
)
def test_a_manifest_that_once_ran_wrongly(run_job, kube, tmp_path, name, lines):
    if not FAULTS.exists():
        pytest.skip("The checkout has no fault files beside it.")
    manifest = tmp_path / "job.yaml"
    manifest.write_text((FAULTS / f"{name}.yaml").read_text().replace(".default.", f".{kube.namespace}."))

    finished = run_job(manifest)

    printed = sorted(re.findall("PROBE (.*)", finished.log))
    assert finished.code == 0
    assert re.fullmatch("\n".join(lines), "\n".join(printed))
