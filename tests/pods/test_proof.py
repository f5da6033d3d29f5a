"""Real PyTorch ranks that train apart, and those that only seem to."""

import pytest

from tests.support.manifests import pytorch_job
from tests.support.training import EXTRA_IMAGE, IMAGE

pytestmark = pytest.mark.kind("pytorch")
matrix = pytest.mark.matrix

START = """
import os, sys, time, torch, torch.distributed as dist
RANK = int(os.environ.get("RANK", 0))
def train(seconds=0):
    weights = torch.ones(1, requires_grad=True)
    optimizer, end = torch.optim.SGD([weights], 0.1), time.time() + seconds
    while True:
        weights.sum().backward()
        optimizer.step()
        if time.time() > end:
            return
        time.sleep(0.1)
def join_alone():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
def join_all():
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
"""
SPAWNS = """
def work(local):
    if {together}:
        dist.init_process_group("gloo", rank=2 * RANK + local, world_size=4)
    else:
        dist.init_process_group("gloo", "file:///tmp/store", rank=local, world_size=2)
    train(1)
    dist.barrier()
if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="{method}")
"""
LIGHTNING_ALONE = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self): super().__init__(); self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch): return self.layer(batch).sum()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
lightning.Trainer(max_epochs=1, logger=False).fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))
"""


def job_of(program, command="python /train.py", first="", **params):
    files = {"/train.py": {"text": START + program}, "/first.py": {"text": START + first}}
    return {"kind": "pytorch", "image": IMAGE, "workers": 2, "command": command, "files": files} | params


def case(name, job, *values, usual=False):
    return pytest.param(job, *values, id=name, marks=() if usual else matrix)


@pytest.mark.parametrize(
    ("job", "finding", "remedy"),
    [
        case(
            "no group", job_of("train()"), "no process group in ranks 0-1", "init_process_group", usual=True
        ),
        case(
            "a PYTHONPATH of its own",
            job_of("train()", "PYTHONPATH=/src python /train.py"),
            "no process group",
            "init_process_group",
        ),
        case(
            "short groups of one",
            job_of("join_alone(); dist.destroy_process_group()"),
            "different process groups",
            "independent_ranks=True",
        ),
        case(
            "Accelerate",
            job_of("import accelerate; accelerate.PartialState()"),
            "Accelerate has set itself up as the only process",
            "cpu=True",
        ),
        case(
            "Lightning",
            job_of(LIGHTNING_ALONE, image=EXTRA_IMAGE),
            "Lightning has set itself up",
            "num_nodes",
        ),
        case("spawn", job_of(SPAWNS.format(together=False, method="spawn")), "groups of 2", "MASTER_ADDR"),
        case("fork", job_of(SPAWNS.format(together=False, method="fork")), "groups of 2", "MASTER_ADDR"),
        case(
            "no group below a launcher",
            job_of("train()", "torchrun /train.py", workers=1, slots_per_worker=2),
            "no process group in ranks 0-1",
            "DistributedDataParallel",
        ),
        case(
            "more ranks than slots",
            job_of("join_all(); train(600)", "torchrun --nproc_per_node 2 /train.py", slots_per_worker=1),
            "runs 2 ranks, but the task has 1",
            "slots_per_worker",
        ),
        case(
            "a size of the program's own",
            job_of('dist.init_process_group("gloo", rank=RANK, world_size=3)'),
            "nobody starts rank 2",
            "workers times slots_per_worker",
        ),
        case(
            "an address of the program's own",
            job_of('os.environ["MASTER_ADDR"] = "localhost"; join_all()'),
            "their own loopback address",
            "$MASTER_ADDR",
        ),
        case(
            "launchers that count ranks as nodes",
            job_of("join_all()", "torchrun --nnodes $WORLD_SIZE /train.py", slots_per_worker=2),
            "nobody starts node ranks 2-3",
            "$NNODES",
        ),
        case(
            "long groups of one", job_of("join_alone(); train(600)"), "do not train together", "--standalone"
        ),
    ],
)
def test_ranks_that_do_not_train_together_fail_the_job(run_job, request, job, finding, remedy):
    if job["image"] == EXTRA_IMAGE:
        request.getfixturevalue("extra_images")

    run = run_job(job | {"restart_on": [1], "time_limits": {"run": 150}})

    failure = run.value["failure"]
    assert (failure["cause"], run.value["restarts"]) == ("program", 0)
    assert finding in failure["summary"] and remedy in failure["summary"]


@matrix
def test_a_manifest_whose_ranks_nobody_starts_fails(run_job):
    job = pytorch_job(
        ["python", "-c", START + "join_all()"], {"Master": 1, "Worker": 1}, IMAGE, nprocPerNode="2"
    )

    assert "nobody starts ranks 2-3" in run_job(job).value["failure"]["summary"]


@matrix
def test_ranks_that_step_with_no_group_are_warned_and_may_still_join(run_job):
    run = run_job(job_of("train(65); join_all()"))

    assert run.code == 0
    assert run.log.count("optimizers have stepped with no process group") == 1


STEP_FIRST = "python /first.py && python /train.py"
SUBGROUPS = """
join_all()
groups = [dist.new_group([rank]) for rank in range(2)]
dist.all_reduce(torch.ones(1), group=groups[RANK])
train(1)
"""
POOL = """
def prepare(_):
    import accelerate
    accelerate.PartialState()
    time.sleep(1)
if __name__ == "__main__":
    with torch.multiprocessing.Pool(1) as pool:
        pool.map(prepare, [1])
"""
LOADERS = """
if __name__ == "__main__":
    join_all()
    for method in ("fork", "spawn"):
        for _ in torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context=method):
            train(0.5)
"""


@pytest.mark.parametrize(
    "job",
    [
        case(
            "a step first, and a group that is made twice",
            job_of("join_alone(); train(1); dist.destroy_process_group(); join_all()", STEP_FIRST, "train()"),
            usual=True,
        ),
        case("minutes apart", job_of("time.sleep(130 * RANK); join_all(); train()")),
        case("rank 0 comes last", job_of("join_all()", "sleep $((60 - 60 * RANK)); python /train.py")),
        case("a long step first", job_of("join_all(); train()", STEP_FIRST, "join_alone(); train(70)")),
        case(
            "a step before a launcher",
            job_of("join_all()", "python /first.py; torchrun /train.py", "join_alone(); train(50)"),
        ),
        case("a short group after steps", job_of("train(1); join_all(); dist.destroy_process_group()")),
        case(
            "alone after the training",
            job_of("join_all(); dist.destroy_process_group(); join_alone(); train(50)"),
        ),
        case("Accelerate in a pool's workers", job_of(POOL)),
        case("subgroups", job_of(SUBGROUPS)),
        case("inference", job_of("torch.nn.Linear(1, 1)(torch.ones(1))")),
        case("independent ranks", job_of("join_alone(); train(1)", independent_ranks=True)),
        case(
            "independent launchers",
            job_of("join_all(); train()", "torchrun --standalone /train.py", independent_ranks=True),
        ),
        case("loader workers", job_of(LOADERS, slots_per_worker=1)),
        case("spawn", job_of(SPAWNS.format(together=True, method="spawn"))),
        case("Accelerate on the side", job_of("join_all(); import accelerate; accelerate.PartialState()")),
        case("without the probe", job_of("train()", inspect_ranks=False)),
        case("python -I", job_of("train()", "python -I /train.py")),
        case(
            "a private name is missing",
            job_of("del dist.ProcessGroup._get_sequence_number_for_group; join_all(); train(1)"),
        ),
    ],
)
def test_innocent_jobs_succeed(run_job, job):
    run = run_job(job)

    assert (run.code, run.value["restarts"]) == (0, 0)


@matrix
def test_a_time_limit_says_who_never_reached_the_rendezvous(run_job):
    program = "if RANK == 1:\n    time.sleep(600)\njoin_all()"
    line = (START + program).split("\n").index("    time.sleep(600)") + 1

    run = run_job(job_of(program, time_limits={"run": 30}))

    failure = run.value["failure"]
    assert (failure["cause"], failure["rank"]) == ("run-timeout", 1)
    assert f"has not reached the rendezvous, and is at /train.py, line {line}" in failure["summary"]
    assert "raise `time_limits.run`" not in run.log
