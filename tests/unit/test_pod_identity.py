"""What a manifest's pods are given without their controller, and the rendezvous that are refused."""

import pytest

from airflow_mpi_provider.job.spec.summary import describe
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.renderer import render, unsupported_reason
from tests.support.manifests import config_map, field, mpi_job, mx_job, pytorch_job, role, service
from tests.unit.test_manifest import KUBEFLOW, NAME, NATIVE, child, parse, plan, refusal, variables

PREFIX = "training.kubeflow.org/"
BOTH = {"Master": 1, "Worker": 2}
TORCHRUN = ["torchrun", "train.py"]


def jobs(made):
    """Each Job's pod template, by the end of the Job's name."""
    found = (each for each in made.manifests if each["kind"] == "Job")
    return {each["metadata"]["name"].removeprefix(f"{NAME}-"): each["spec"]["template"] for each in found}


def main(template):
    return template["spec"]["containers"][0]


def values(made, name):
    return {job: variables(main(template)).get(name) for job, template in jobs(made).items()}


def with_commands(master, worker, workers=1):
    job = pytorch_job(worker.split(), {"Master": 1, "Worker": workers})
    main(job["spec"]["pytorchReplicaSpecs"]["Master"]["template"])["command"] = master.split()
    return job


class TestNames:
    @pytest.mark.parametrize("command", [["train"], None], ids=["command", "entrypoint"])
    def test_each_pod_has_its_rank_and_host_name_in_its_spec(self, command):
        made = plan(pytorch_job(command, BOTH), NATIVE)
        assert values(made, "RANK") == {"master": "0", "worker-0": "1", "worker-1": "2"}
        hosts = [each["spec"]["hostname"] for each in jobs(made).values()]
        assert hosts == [f"{NAME}-master-0", f"{NAME}-worker-0", f"{NAME}-worker-1"]

    def test_without_a_master_worker_0_leads(self):
        made = plan(pytorch_job(["train"], {"Worker": 2}), NATIVE, workers=3)
        assert values(made, "RANK") == {"worker-0": "0", "worker-1": "1", "worker-2": "2"}
        assert made.root["metadata"]["name"] == f"{NAME}-worker-0"
        assert describe(parse(pytorch_job(["train"], {"Worker": 2}))).startswith("Size: 2 pods (2 workers)")

    def test_a_parameter_that_reads_the_pods_name_is_not_changed_by_rendering(self):
        job = pytorch_job(["train"], BOTH)
        given = {"env_vars": {"POD": {"value_from": {"fieldRef": {"fieldPath": "metadata.name"}}}}}
        spec = parse(job, **given)
        made = render(spec, tracking.Attempt(job_id="0" * 32), NATIVE)
        assert (
            field("POD", "metadata.annotations['airflow-mpi/host-name']") in main(jobs(made)["master"])["env"]
        )
        assert spec == parse(job, **given)

    def test_without_a_master_the_manifests_variables_stand(self):
        own = {
            "env": [{"name": "WORLD_SIZE", "value": "16"}],
            "envFrom": [{"configMapRef": {"name": "settings"}}],
        }
        made = plan(
            [pytorch_job(["train"], {"Worker": 2}, container=own), config_map(MASTER_PORT="1")], NATIVE
        )
        assert set(values(made, "WORLD_SIZE").values()) == {"16"}
        assert set(values(made, "MASTER_PORT").values()) == {None}

    def test_a_lone_mxnet_worker_has_no_scheduler(self):
        (pod,) = jobs(plan(mx_job(roles={"Worker": role("mxnet", command=["a"])}), NATIVE)).values()
        assert pod["spec"]["hostname"] == f"{NAME}-worker-0"
        assert variables(main(pod)).items() >= {"DMLC_PS_ROOT_URI": "", "DMLC_PS_ROOT_PORT": "0"}.items()

    def test_overrides_do_not_renumber_an_mxjobs_workers(self):
        made = plan(mx_job(), NATIVE, workers=4, worker={"overrides": {1: {"env_vars": {"A": "1"}}}})
        for index in range(4):
            pod = jobs(made)[f"worker-{index}"]
            assert pod["spec"]["hostname"] == f"{NAME}-worker-{index}"
            assert variables(main(pod))["MX_CONFIG"].endswith(f'"index":{index}}}}}')
            assert main(pod)["command"] == ["/bin/sh", "/etc/airflow-mpi/start.sh", "worker"]

    def test_a_templates_own_host_name_and_subdomain_stand(self):
        job = pytorch_job(["train"], {"Master": 1}, pod={"hostname": "head", "subdomain": "peers"})
        pod = jobs(plan(job, NATIVE))["master"]["spec"]
        assert (pod["hostname"], pod["subdomain"]) == ("head", "peers")

    def test_a_service_finds_the_one_pod_that_it_selects(self):
        wanted = {f"{PREFIX}job-name": "old", f"{PREFIX}job-role": "worker", f"{PREFIX}replica-index": "1"}
        made = plan([mpi_job(), service(wanted)], NATIVE)
        selector = made.shared[0]["spec"]["selector"].items()
        selected = [name for name, pod in jobs(made).items() if selector <= pod["metadata"]["labels"].items()]
        assert selected == ["worker-1"]

    def test_tensorboard_finds_a_worker_that_has_its_own_job(self):
        job = mpi_job(worker=role(replicas=2, env=[field("POD", "metadata.name")]))
        made = plan(job, NATIVE, tensorboard={"log_dir": "/logs"})
        affinity = child(made, "Deployment")["spec"]["template"]["spec"]["affinity"]
        assert f"'batch.kubernetes.io/job-name': '{NAME}-worker-0'" in str(affinity)

    def test_kubectl_gets_the_pods_real_name(self):
        names = [field("POD", "metadata.name"), field("HOST", "metadata.name")]
        job = pytorch_job(["sh", "-c", "kubectl get pod $POD; train $HOST"], BOTH, container={"env": names})
        pod, host = main(jobs(plan(job, NATIVE))["worker-0"])["env"][:2]
        assert pod == names[0]
        assert host == field("HOST", "metadata.annotations['airflow-mpi/host-name']")

    @pytest.mark.parametrize("line", ["kubectl exec old-worker-$i -- true", "kubectl wait pod/old-worker-0"])
    def test_kubectl_cannot_find_a_pod_by_its_host_name(self, line):
        job = mpi_job("v1", role(command=["sh", "-c", line]))
        assert "gives kubectl the pod old-worker-" in refusal(job, NATIVE)
        assert unsupported_reason(parse(job), KUBEFLOW) is None


@pytest.mark.parametrize(
    ("stated", "container", "count"),
    [
        ("auto", {"resources": {"limits": {"cpu": "2500m"}}}, "2"),
        ("auto", {"resources": {"limits": {"cpu": "500m", "rdma/hca": 1, "nvidia.com/gpu": 0}}}, "1"),
        ("auto", {"resources": {"limits": {"cpu": 32, "nvidia.com/gpu": 4}}}, "4"),
        ("auto", {"resources": {"limits": {"cpu": 32, "habana.ai/gaudi": 8}}}, "8"),
        ("auto", {"resources": {"limits": {"cpu": 32}, "claims": [{"name": "gpus"}]}}, "auto"),
        ("auto", {"resources": {"limits": {"cpu": 32, "nvidia.com/mig-1g.10gb": 1}}}, "auto"),
        ("auto", {}, "auto"),
        ("cpu", {"resources": {"limits": {"cpu": 3, "nvidia.com/gpu": 1}}}, "3"),
        ("gpu", {"resources": {"limits": {"cpu": 3}}}, "gpu"),
        ("5", {"resources": {"limits": {"cpu": 3}}}, "5"),
    ],
)
class TestProcessesInEachPod:
    def test_by_the_manifests_field(self, stated, container, count):
        made = plan(pytorch_job(TORCHRUN, BOTH, container=container, nprocPerNode=stated), NATIVE)
        assert set(values(made, "PET_NPROC_PER_NODE").values()) == {count}
        assert set(values(made, "WORLD_SIZE").values()) == {"15" if stated == "5" else "3"}

    @pytest.mark.parametrize(
        "line",
        [["torchrun", "--nproc-per-node", "@", "a.py"], ["sh", "-c", "torchrun --nproc_per_node=@ a.py"]],
    )
    def test_by_torchruns_option(self, stated, container, count, line):
        job = pytorch_job([word.replace("@", stated) for word in line], BOTH, container=container)
        assert main(jobs(plan(job, NATIVE))["worker-1"])["args"] == [
            word.replace("@", count) for word in line
        ]


class TestRendezvous:
    @pytest.mark.parametrize("target", [NATIVE, KUBEFLOW], ids=["native", "kubeflow"])
    @pytest.mark.parametrize(
        ("job", "words"),
        [
            (pytorch_job(["torchrun", "--standalone", "a.py"], BOTH), "Worker.template: with --standalone"),
            (pytorch_job(["sh", "-c", "cd a; torchrun --nnodes 1 a.py"], {"Worker": 2}), "--nnodes=1"),
            (pytorch_job(None, BOTH, container={"args": ["--standalone", "a.py"]}), "--standalone"),
            (pytorch_job(["torchrun", "--node_rank=0", "a.py"], {"Master": 1, "Worker": 1}), "--node-rank=0"),
            (pytorch_job(["torchrun", "--rdzv-endpoint=localhost:0", "a.py"], {"Worker": 2}), "localhost:0"),
            (with_commands("torchrun --node_rank=0 a.py", "torchrun --node_rank=1 a.py", 2), "--node-rank=1"),
            (
                pytorch_job(
                    ["torchrun", "--nnodes=$(N)", "a.py"],
                    BOTH,
                    container={"env": [{"name": "N", "value": "1"}]},
                ),
                "--nnodes=1",
            ),
            (
                pytorch_job(TORCHRUN, BOTH, container={"env": [{"name": "PET_STANDALONE", "value": "1"}]}),
                "--standalone",
            ),
            (pytorch_job(TORCHRUN, BOTH, elasticPolicy={"standalone": True}), "elasticPolicy.standalone"),
            (pytorch_job(TORCHRUN, BOTH, elasticPolicy={"rdzvHost": "localhost"}), "elasticPolicy.rdzvHost"),
        ],
    )
    def test_one_that_keeps_the_pods_apart_is_refused(self, job, words, target):
        assert words in refusal(job, target)

    @pytest.mark.parametrize(
        "job",
        [
            pytorch_job(["torchrun", "--standalone", "--nnodes=1", "a.py"], {"Master": 1}),
            pytorch_job(["torchrun", "--nnodes=3", "--node_rank=$(RANK)", "a.py"], BOTH),
            pytorch_job(["sh", "-c", "torchrun --standalone prepare.py; torchrun a.py"], BOTH),
            pytorch_job(
                ["torchrun", "--node_rank=0", "a.py"], {"Worker": 2}, elasticPolicy={"maxReplicas": 2}
            ),
            with_commands("torchrun --node_rank=0 a.py", "torchrun --node_rank=1 a.py"),
            with_commands(
                "torchrun --rdzv_endpoint=localhost:1 a", "torchrun --rdzv_endpoint=old-master-0:1 a", 2
            ),
            with_commands("torchrun --standalone a.py", "python serve_data.py", 2),
            with_commands("python watch.py", "torchrun --nnodes=2 a.py", 2),
        ],
    )
    def test_one_that_joins_them_is_not(self, job):
        assert plan(job, NATIVE).root["kind"] == "Job"

    @pytest.mark.parametrize("target", [NATIVE, KUBEFLOW], ids=["native", "kubeflow"])
    @pytest.mark.parametrize(
        "job",
        [
            pytorch_job(TORCHRUN, {"Worker": 2}, elasticPolicy={"rdzvBackend": "etcd", "rdzvHost": "store"}),
            pytorch_job(["torchrun", "--rdzv_backend=etcd-v2", "--rdzv_endpoint=store", "a.py"], BOTH),
        ],
        ids=["policy", "options"],
    )
    def test_one_outside_the_job_gets_an_id_for_each_attempt(self, job, target):
        spec = parse(job)
        for number in (0, 1):
            text = str(render(spec, tracking.Attempt(job_id="0" * 32, number=number), target).root["spec"])
            name = f"old-0000000000-{number}"
            assert f"'rdzvId': '{name}'" in text or f"'PET_RDZV_ID', 'value': '{name}'" in text

    def test_the_users_own_id_stands(self):
        policy = {"rdzvBackend": "etcd", "rdzvHost": "store"}
        by_field = pytorch_job(TORCHRUN, {"Worker": 2}, elasticPolicy=policy | {"rdzvId": "mine"})
        by_variable = pytorch_job(TORCHRUN, {"Worker": 2}, elasticPolicy=policy)
        for made in (plan(by_field, NATIVE), plan(by_variable, NATIVE, env_vars={"PET_RDZV_ID": "mine"})):
            assert set(values(made, "PET_RDZV_ID").values()) == {"mine"}

    @pytest.mark.parametrize(("workers", "nodes"), [(2, "2:4"), (5, "5")])
    def test_an_elastic_range_holds_if_the_job_fits_it(self, workers, nodes):
        job = pytorch_job(TORCHRUN, {"Worker": 2}, elasticPolicy={"minReplicas": 2, "maxReplicas": 4})
        assert set(values(plan(job, NATIVE, workers=workers), "PET_NNODES").values()) == {nodes}
