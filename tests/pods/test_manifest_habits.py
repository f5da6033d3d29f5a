"""What people's manifests rely on under their own controller still holds in real pods here."""

import pytest

from tests.support.manifests import IMAGE, config_map, field, mpi_job, mx_job, role

MPIRUN = "mpirun --allow-run-as-root"
HOSTS = "$(cut -d' ' -f1 /etc/mpi/hostfile)"
# The image has no SSH set-up, so a manifest that is to run under mpi-operator as written brings one.
OWN_SSHD = ["/usr/sbin/sshd", "-De", "-f", "/dev/null", "-h", "/root/.ssh/id_rsa", "-o", "StrictModes=no"]
TRUSTING = "-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR"


def launcher(script, pod=None, **container):
    return role("starter", 1, pod, command=["bash", "-ec", script], **container)


def reported(finished):
    assert finished.code == 0, finished
    return finished.value["result"]


def test_a_launcher_that_does_everything_by_hand(run_job):
    waits = {
        "name": "wait",
        "image": IMAGE,
        "volumeMounts": [{"name": "mpi-job-config", "mountPath": "/etc/mpi"}],
        "command": ["bash", "-c", f"for h in {HOSTS}; do until : </dev/tcp/$h/22; do sleep 1; done; done"],
    }
    script = f"""
        export PATH=/usr/local/bin:/usr/bin:/bin
        for h in {HOSTS}; do until ssh {TRUSTING} $h true; do sleep 1; done; done
        for i in 1 0; do echo "old-worker-$i.old slots=1"; done >/tmp/hosts
        last=$({MPIRUN} -np 1 --hostfile /tmp/hosts printenv INDEX)
        first=$({MPIRUN} -np 1 hostname -i)
        until master=$(getent hosts $MASTER_ADDR) && getent hosts old-launcher.old; do sleep 1; done
        cores=$({MPIRUN} -np 1 --map-by slot:PE=1 nproc)
        echo "::result::[$last, $cores, \\"$first\\", \\"${{master%% *}}\\"]"
    """
    job = mpi_job(
        launcher=launcher(
            script, {"initContainers": [waits]}, env=[{"name": "MASTER_ADDR", "value": "old-worker-0.old"}]
        ),
        worker=role(
            "ranks", 2, env=[field("INDEX", "metadata.labels['training.kubeflow.org/replica-index']")]
        ),
    )
    last, cores, first, master = reported(run_job(job))
    assert (last, cores, first) == (1, 1, master)


@pytest.mark.matrix
def test_two_runs_at_once_each_find_their_own_pods(start_job, backend):
    """The hostfile and the script stand in a ConfigMap, which gets the name in the way that we advise."""
    script = f"""
        until ssh {TRUSTING} $FIRST true; do sleep 1; done
        until host=$(ssh {TRUSTING} $FIRST hostname); do sleep 1; done
        echo "::result::\\"$host\\""
    """
    starter = launcher(
        ". /app/run",
        {"volumes": [{"name": "app", "configMap": {"name": "settings"}}]},
        env=[{"name": "FIRST", "value": "old-worker-0.old"}],
        volumeMounts=[{"name": "app", "mountPath": "/app"}],
    )
    job = {
        "apiVersion": "v1",
        "kind": "List",
        "items": [
            mpi_job(launcher=starter, worker=role("ranks", 1, command=OWN_SSHD)),
            config_map(run=script),
        ],
    }
    for finished in [each.wait() for each in [start_job(job, backend), start_job(job, backend)]]:
        assert reported(finished) == f"{finished.value['name'].removesuffix('-launcher')}-worker-0"


@pytest.mark.matrix
def test_workers_that_only_idle(run_job, backend):
    job = mpi_job(
        launcher=launcher(f'echo "::result::$({MPIRUN} hostname | sort -u | wc -l)"'),
        worker=role("ranks", 2, command=["sleep", "infinity"]),
    )
    finished = run_job(job, backend)
    assert (reported(finished), finished.value["backend"]) == (2, backend)


@pytest.mark.matrix
def test_a_probe_finds_its_port_by_name_on_the_nodes_network(kube, run_job):
    worker = role(
        "ranks",
        1,
        {"hostNetwork": True},
        command=[*OWN_SSHD, "-p", "2291"],
        ports=[{"name": "ssh", "containerPort": 2291}],
        startupProbe={"tcpSocket": {"port": "ssh"}, "periodSeconds": 1, "failureThreshold": 120},
    )
    job = mpi_job(launcher=launcher(f"{MPIRUN} sleep 5; echo ::result::1"), worker=worker)
    assert reported(run_job(job)) == 1
    assert not [each for each in kube.list("events") if "strconv" in each["message"]]


@pytest.mark.matrix
def test_mpichs_ranks_get_the_launchers_variables(run_job):
    image = {"image": "airflow-mpi-mpich:dev"}
    script = 'export RATE=7; echo "::result::$(mpirun -np 1 printenv RATE)"'
    job = mpi_job(launcher=launcher(script, **image), worker=role("a", 1, **image), mpiImplementation="MPICH")
    assert reported(run_job(job)) == 7


@pytest.mark.matrix
@pytest.mark.kind("mxnet")
def test_an_mxjob_that_waits_for_all_its_workers(run_job, backend):
    late = 'sleep $((DMLC_WORKER_ID * 10)); echo "::result::$DMLC_WORKER_ID"'
    roles = {"Scheduler": role("mxnet", command=["true"]), "Worker": role("mxnet", 2, command=["sh", "-c"])}
    roles["Worker"]["template"]["spec"]["containers"][0]["args"] = [late.replace("$(", "$$(")]
    assert reported(run_job(mx_job("v1beta1", roles, successPolicy="AllWorkers"), backend)) == 1


def test_an_images_entry_point_runs_when_asked(run_job):
    job = {
        "image": "airflow-mpi-entrypoint:dev",
        "command": 'echo "::result::\\"$FROM_ENTRYPOINT\\""',
        "pod": {"use_entrypoint": True},
    }
    assert reported(run_job(job)) == "yes"
