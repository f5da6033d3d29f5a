"""The agent's check of the GPUs: its rules, and its calls of ``nvidia-smi``."""

import asyncio
import functools
import multiprocessing
import os
import random
import re
import signal
import subprocess

import pytest

from airflow_mpi_provider.agent import gpus
from airflow_mpi_provider.agent.gpus import FIELDS, Health, History
from airflow_mpi_provider.agent.system import nvidia_smi
from airflow_mpi_provider.agent.system.nvidia_smi import NvidiaSmi
from airflow_mpi_provider.agent.system.process_table import ProcessTable, read_process
from airflow_mpi_provider.agent.system.processes import Processes
from airflow_mpi_provider.agent.waiting import now
from sandbox.layout import CHECKOUT
from tests.support.nvidia_smi import Gpus

MEMORY = "memory.used"
ERRORS = "ecc.errors.uncorrected.volatile.total"
PENDING = "remapped_rows.pending"
FAILURE = "remapped_rows.failure"
ACTION = "gpu_recovery_action"
HEALTHY = {MEMORY: 0, "temperature.gpu": 30, ERRORS: 0, PENDING: "No", FAILURE: "No", ACTION: "None"}
HARMLESS = [
    "[N/A]",
    "N/A",
    "[Not Supported]",
    "[Insufficient Permissions]",
    "[Requested functionality has been deprecated]",
    "",
    "Something Else",
]
NO_HANDLE = "Unable to determine the device handle for GPU0000:65:00.0: Unknown Error"

each_capture = pytest.mark.parametrize(
    "capture", sorted(CHECKOUT.parent.glob("shared/upstream/nvidia-smi/*.txt")), ids=lambda path: path.stem
)


def output(*rows):
    """Each row is given by the cells in which it differs from a healthy one."""
    whole = [{"index": index, "uuid": f"GPU-a{index}", **HEALTHY, **row} for index, row in enumerate(rows)]
    return "".join(", ".join(str(row[field]) for field in FIELDS) + "\n" for row in whole).encode()


def reading(*rows):
    return gpus.parse(FIELDS, output(*rows), 0)


def before(found, history=None):
    return (history or History("all")).before_run(found, follows_other_ranks=False)


def started(*rows):
    history = History("all")
    assert not before(reading(*rows), history).fault
    return history


def captured_readings(capture):
    """The idle and the loaded GPU, as our query would have shown them."""
    for header, row in re.findall(r"^(timestamp, driver_version.*)\n(.*)", capture.read_text(), re.MULTILINE):
        names = [name.partition(" [")[0] for name in header.split(", ")]
        cells = dict(zip(names, row.split(", "), strict=True))
        yield reading({field: cells[field].removesuffix(" MiB") for field in FIELDS})


@each_capture
def test_real_gpus_are_healthy(capture):
    idle, loaded = captured_readings(capture)
    history = History("all")

    assert idle.lists_all and loaded.lists_all
    assert idle.gpus[0].recovery_action == "None"
    assert idle.gpus[0].uncorrected_errors == 0
    assert before(loaded) == Health()
    assert history.before_run(idle, follows_other_ranks=True) == Health()
    assert history.after_run(loaded) == Health()
    assert history.must_wait(loaded, follows_other_ranks=False)
    assert not history.must_wait(idle, follows_other_ranks=False)


@each_capture
def test_real_drivers_know_our_fields(capture):
    section = capture.read_text().partition("$ nvidia-smi --help-query-gpu")[2].partition("# $ ")[0]

    assert set(FIELDS) <= set(re.findall(r'^"([\w.]+)"', section, re.MULTILINE))


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        (ACTION, "Reset", "needs a reset"),
        (ACTION, "Drain and Reset", "needs a reset"),
        (ACTION, "Bus Reset", "needs a reset"),
        (ACTION, "Reboot", "needs a reboot of its node"),
        (ACTION, "Drain P2P", "needs to be drained"),
        (ACTION, "Recover IMEX Domain", "needs to be recovered"),
        (ACTION, "[GPU requires reset]", "needs a reset"),
        ("temperature.gpu", "[GPU requires reset]", "needs a reset"),
        (MEMORY, "[GPU is lost]", "is lost"),
        (ERRORS, "[Unknown Error]", "does not answer"),
        (PENDING, "ERR!", "does not answer"),
    ],
)
def test_a_cell_is_a_fault_before_and_after_a_run(field, value, words):
    found = reading({}, {field: value})
    expected = Health(fault=f"GPU 1 (GPU-a1) {words} ({field} is {value})")

    assert before(found) == expected
    assert started({}, {}).after_run(found) == expected


@pytest.mark.parametrize("value", ["Yes", "1"])
def test_a_failed_remapping_is_a_fault(value):
    assert FAILURE in before(reading({FAILURE: value})).fault


def test_a_row_of_errors_is_named_by_its_position():
    found = reading({}, dict.fromkeys(FIELDS, "[GPU is lost]"))

    assert before(found).fault == "GPU 1 is lost (index is [GPU is lost])"


@pytest.mark.parametrize("exit_code", [0, 15, 255])
def test_the_text_counts_whatever_the_exit_code(exit_code):
    unreachable = gpus.parse(FIELDS, f"{NO_HANDLE}\n".encode() + output({}), exit_code)
    with_warning = gpus.parse(FIELDS, output({ACTION: "Reset"}) + b"WARNING: infoROM\n", exit_code)

    assert started({}, {}).after_run(unreachable).fault == f"a GPU cannot be reached ({NO_HANDLE})"
    assert "needs a reset" in before(with_warning).fault


@pytest.mark.parametrize("damage", [{ERRORS: 2}, {PENDING: "Yes"}, {PENDING: 1}], ids=str)
def test_damaged_memory_is_a_fault_only_if_the_run_has_seen_it_happen(damage):
    (field,) = damage
    history = History("all")
    first = before(reading(damage), history)

    assert not first.fault and field in first.warning
    assert history.after_run(reading(damage)) == Health()
    assert before(reading(damage), history) == Health()
    assert field in started({}).after_run(reading(damage)).fault
    assert started({field: "[N/A]"}).after_run(reading(damage)) == Health()
    assert History("all").after_run(reading(damage)) == Health()


def test_errors_are_compared_with_those_of_the_same_gpu_before_the_last_run():
    history = started({}, {})
    before(reading({ERRORS: 5}, {}), history)

    assert history.after_run(reading({ERRORS: 5}, {})) == Health()
    assert history.after_run(reading({}, {})) == Health()
    assert re.fullmatch(r"GPU 1 .* from 0 to 1\)", history.after_run(reading({ERRORS: 5}, {ERRORS: 1})).fault)


def test_only_new_warnings_are_given():
    history = started({ERRORS: 1}, {})

    assert re.fullmatch("GPU 1 [^;]*", before(reading({ERRORS: 1}, {PENDING: "Yes"}), history).warning)


@pytest.mark.parametrize("value", HARMLESS)
def test_harmless_values(value):
    for field in FIELDS:
        found = reading({field: value})

        assert before(found) == Health()
        assert started({}).after_run(found) == Health()


def test_rows_are_compared_with_the_most_that_the_pod_has_seen():
    history = started({})
    assert history.after_run(reading({}, {}, {})) == Health()
    assert before(gpus.Reading(), history) == Health()

    assert "lists 2, and listed 3" in history.after_run(reading({}, {})).fault
    assert "lists 2, and listed 3" in before(reading({}, {}), history).fault


@pytest.mark.parametrize("answer", [(b"", 0), (b"\n", 0), (b"No devices were found\n", 6)])
@pytest.mark.parametrize("setting", [None, "all", "GPU-a0", "none", "void", ""])
def test_no_gpu_is_a_fault_unless_the_pod_was_given_none(answer, setting):
    empty = gpus.parse(FIELDS, *answer)
    history = History(setting)

    assert bool(before(empty, history).fault) == (setting in (None, "all", "GPU-a0"))
    assert before(reading({}), history) == Health()
    assert history.after_run(empty).fault


NOT_UNDERSTOOD = {
    "NVML": (b"Failed to initialize NVML: Unknown Error\n", 255),
    "driver": (b"NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.\n", 9),
    "killed at once": (b"", 137),
    "killed after a row": (output({}), 137),
    "few columns": (output({}) + b"1, GPU-a1, ERR!\n", 0),
    "many columns": (output({ACTION: "Reset, Reset"}), 0),
    "huge": (output({ACTION: "Reset"}) * 5000, 0),
    "huge number": (output({}, {ERRORS: "9" * 5000}), 0),
    "not UTF-8": (b"\xff\xfe\n" + output({ACTION: "Reset"}), 0),
}


@pytest.mark.parametrize("case", NOT_UNDERSTOOD)
def test_what_is_not_understood_passes(case):
    found = gpus.parse(FIELDS, *NOT_UNDERSTOOD[case])

    assert before(found) == Health()
    assert started({}, {}).after_run(found) == Health()


def test_garbage_passes():
    chance = random.Random(1)
    pieces = [b",", b", ", b"\n", b"\r", b"\0", b"-1", b"x", b"[", b"GPU-", b"None", "²٣".encode(), b"\xff"]
    for _ in range(1000):
        garbage = b"?" + b"".join(chance.choices(pieces, k=chance.randrange(40)))
        for text in (garbage, b"?" + chance.randbytes(80)):
            found = gpus.parse(FIELDS, text, chance.choice([0, 1]))

            assert started({}, {}).after_run(found) == Health(), text
            assert gpus.without_refused(FIELDS, text) == FIELDS


def test_a_fault_is_one_short_printable_line_however_the_output_is_damaged():
    chance = random.Random(2)
    whole = output(*[{ACTION: "Reset", ERRORS: 3}] * 8) + f"{NO_HANDLE * 9}\n".encode()
    for _ in range(300):
        text = bytearray(whole)
        for _ in range(chance.randrange(30)):
            text[chance.randrange(len(text))] = chance.randrange(128)
        fault = started({}).after_run(gpus.parse(FIELDS, bytes(text), 0)).fault

        assert len(fault) <= 300 and fault.isprintable()


def test_faults_that_do_not_fit_are_counted():
    fault = before(reading(*[{ACTION: "Reset"}] * 8)).fault

    assert fault.endswith("GPU 3 (GPU-a3) needs a reset (gpu_recovery_action is Reset); and 4 more")


def test_whose_memory_is_waited_for():
    def waits(history, used, follows=False, **cells):
        return history.must_wait(reading({}, {MEMORY: used, **cells}), follows_other_ranks=follows)

    shared = started({}, {MEMORY: 9000})

    assert not waits(History("all"), 9000)
    assert waits(History("all"), 512, follows=True)
    assert not waits(History("all"), 511, follows=True)
    assert not waits(History("all"), "[Insufficient Permissions]", follows=True)
    assert not waits(History("all"), 9000, follows=True, gpu_recovery_action="Reset")
    assert not waits(shared, 9511, follows=True)
    assert not waits(shared, 0)
    assert "has not been freed" in before(reading({}, {MEMORY: 20000}), shared).warning
    assert waits(shared, 9512)


@pytest.fixture
def stand_in(tmp_path):
    return Gpus(tmp_path)


def test_the_stand_in_answers_for_its_node(stand_in):
    def ask(node, fields):
        argv = [stand_in.program, f"--query-gpu={fields}", "--format=csv"]
        environment = {**stand_in.environment(), "AIRFLOW_MPI_NODE": node}
        done = subprocess.run(argv, env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout

    stand_in.set({MEMORY: 7}, gpu=1)
    stand_in.set(node="b", count=0)

    assert ask("a", "memory.used,index") == (0, "memory.used [MiB], index\n0 MiB, 0\n7 MiB, 1\n")
    assert ask("a", "index,colour") == (2, 'Field "colour" is not a valid field to query.\n\n')
    assert ask("b", "index") == (6, "No devices were found\n")
    assert [call.node for call in stand_in.calls()] == ["a", "a", "b"]


def in_own_process(test):
    """`Processes` adopts, reaps and kills the children of its process, which so must not be pytest's."""

    @functools.wraps(test)
    def run(**arguments):
        process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(test(**arguments)))
        process.start()
        process.join(30)
        process.kill()
        assert process.exitcode == 0, "See the captured standard error."

    return run


def start(stand_in, *, call_seconds=10, freeing_seconds=10, **variables):
    """For a test in its own process, since the module's times stay changed."""
    nvidia_smi._CALL_SECONDS = call_seconds
    nvidia_smi._FREEING_SECONDS = freeing_seconds
    nvidia_smi._POLL_SECONDS = 0.02
    processes = Processes(serves_ssh=False)
    environment = {**stand_in.environment(), **variables}
    processes.environment = {name.encode(): text.encode() for name, text in environment.items()}
    return NvidiaSmi(processes), processes


async def until(condition):
    deadline = now() + 10
    while not condition():
        assert now() < deadline
        await asyncio.sleep(0.01)


def descendants():
    return list(ProcessTable.read().below(os.getpid()))


@in_own_process
async def test_nothing_is_started_without_nvidia_smi(stand_in):
    smi, processes = start(stand_in, PATH=str(stand_in.folder))
    processes.start = None

    assert await smi.check_before_run(follows_other_ranks=True) == Health()
    assert await smi.check_after_run() == Health()


@in_own_process
async def test_faults_are_found_by_real_calls(stand_in):
    smi, _ = start(stand_in)
    descriptors = os.listdir("/proc/self/fd")  # noqa: PTH208
    stand_in.set({ERRORS: 1, MEMORY: 9000}, gpu=1)
    assert ERRORS in (await smi.check_before_run(follows_other_ranks=False)).warning
    assert await smi.check_after_run() == Health()
    assert await smi.check_before_run(follows_other_ranks=False) == Health()

    for state, words in [
        ({"values": {ERRORS: 2}, "gpu": 1}, "rose from 1 to 2"),
        ({"values": {ACTION: "Drain and Reset"}}, "needs a reset"),
        ({"lost": [1]}, "cannot be reached"),
        ({"count": 1}, "lists 1"),
        ({"count": 0}, "lists 0"),
    ]:
        stand_in.set(**state)
        assert words in (await smi.check_after_run()).fault
    assert len(stand_in.calls()) == 8
    assert os.listdir("/proc/self/fd") == descriptors  # noqa: PTH208


@in_own_process
async def test_a_pod_that_was_given_no_gpu_passes(stand_in):
    smi, _ = start(stand_in, NVIDIA_VISIBLE_DEVICES="")
    stand_in.set(count=0)

    assert await smi.check_before_run(follows_other_ranks=True) == Health()


@in_own_process
async def test_an_old_driver_is_not_asked_again_for_fields_that_it_lacks(stand_in):
    smi, _ = start(stand_in)
    stand_in.set({ERRORS: 1}, unknown=[ACTION, PENDING, FAILURE])
    assert ERRORS in (await smi.check_before_run(follows_other_ranks=False)).warning
    assert len(stand_in.calls()) == 4

    stand_in.set({ERRORS: 2}, unknown=[ACTION, PENDING, FAILURE])
    assert ERRORS in (await smi.check_after_run()).fault
    assert len(stand_in.calls()) == 5


@pytest.mark.parametrize(
    "script",
    [
        "#!/bin/sh\nexec yes",
        "#!/bin/sh\nkill -SEGV $$",
        "#!/no/such/interpreter",
        "#!/bin/sh\necho 'Field \"index\" is not a valid field to query.'",
    ],
    ids=["endless", "crashing", "unusable", "without the index"],
)
@in_own_process
async def test_a_broken_nvidia_smi_passes_at_once(stand_in, script):
    stand_in.program.write_text(f"{script}\n")
    smi, _ = start(stand_in, call_seconds=60)

    assert await smi.check_before_run(follows_other_ranks=True) == Health()
    await until(lambda: not descendants())


@in_own_process
async def test_a_call_that_cannot_be_started_passes(stand_in):
    smi, processes = start(stand_in)
    processes.environment[b"TOO_LONG_FOR_EXEC"] = b"x" * 2**22

    assert await smi.check_after_run() == Health()
    assert not stand_in.calls()


@pytest.mark.parametrize(
    ("later", "words"), [({}, ""), ({MEMORY: 9000, ACTION: "Reset"}, "needs a reset")], ids=["freed", "fault"]
)
@in_own_process
async def test_the_wait_ends_with_freed_memory_or_a_fault(stand_in, later, words):
    smi, _ = start(stand_in, freeing_seconds=60)
    stand_in.set({MEMORY: 9000}, gpu=1)
    check = asyncio.ensure_future(smi.check_before_run(follows_other_ranks=True))
    await until(lambda: len(stand_in.calls()) >= 3)
    assert not check.done()

    stand_in.set(later)
    fault, warning = await check

    assert words in fault and bool(fault) == bool(words)
    assert not warning


@in_own_process
async def test_memory_that_is_never_freed_gives_one_warning(stand_in):
    smi, _ = start(stand_in, freeing_seconds=0.2)
    await smi.check_before_run(follows_other_ranks=False)
    stand_in.set({MEMORY: 9000}, gpu=1)

    health = await smi.check_before_run(follows_other_ranks=False)

    assert not health.fault and re.fullmatch(r"the memory of GPU 1 \S+ has not been freed", health.warning)
    assert await smi.check_before_run(follows_other_ranks=False) == Health()


@in_own_process
async def test_a_slow_call_passes_and_is_killed_with_its_children(stand_in):
    smi, processes = start(stand_in, call_seconds=0.3)
    stand_in.set(count=0, delay=60)

    assert await smi.check_after_run() == Health()

    await until(lambda: not descendants() and not processes.has_helper(smi._last_pid))
    nvidia_smi._CALL_SECONDS = 10
    stand_in.set(count=0)
    assert (await smi.check_after_run()).fault


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["itself", "below a wrapper"])
@in_own_process
async def test_a_call_that_outlives_sigkill_is_not_repeated_and_is_no_rank(stand_in, is_wrapped):
    def spare_the_stuck_process(group, number):
        if not number:
            killpg(group, number)
        elif is_wrapped:
            os.kill(group, number)

    killpg = os.killpg
    os.killpg = spare_the_stuck_process
    smi, processes = start(stand_in, call_seconds=0.5)
    stand_in.set(delay=20 if is_wrapped else 0, hang=not is_wrapped)

    assert await smi.check_before_run(follows_other_ranks=True) == Health()
    await until(lambda: [process.name for process in descendants()] == ["sleep"])
    (stuck,) = descendants()
    try:
        stand_in.set(count=0)
        assert await smi.check_after_run() == Health()
        assert len(stand_in.calls()) == 1
        assert not processes.of_program(ProcessTable.read())
        assert not processes.of_others(ProcessTable.read())
        assert await processes.kill_all([])
        assert read_process(stuck.pid)
    finally:
        os.kill(stuck.pid, signal.SIGKILL)

    await until(lambda: not processes.has_helper(stuck.group))
    nvidia_smi._CALL_SECONDS = 10
    assert (await smi.check_after_run()).fault


@in_own_process
async def test_killing_the_program_does_not_disturb_a_check(stand_in):
    smi, processes = start(stand_in)
    stand_in.set({ACTION: "Reset"}, delay=0.2)
    _, rank_ended = processes.start(["sleep", "20"])
    check = asyncio.ensure_future(smi.check_after_run())
    await until(stand_in.calls)

    while not check.done():
        assert await processes.kill_all([])
        await asyncio.sleep(0.01)

    assert await rank_ended == 128 + signal.SIGKILL
    assert "needs a reset" in check.result().fault


@in_own_process
async def test_the_check_after_a_cancelled_one_is_not_left_out(stand_in):
    smi, _ = start(stand_in)
    stand_in.set(delay=0.2)
    cancelled = asyncio.ensure_future(smi.check_after_run())
    await until(stand_in.calls)
    stand_in.set(count=0)

    cancelled.cancel()
    checks = await asyncio.gather(smi.check_before_run(follows_other_ranks=False), smi.check_after_run())

    assert cancelled.cancelled()
    assert all(health.fault for health in checks)
    assert len(stand_in.calls()) == 3
