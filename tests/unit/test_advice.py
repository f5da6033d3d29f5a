"""The tables of known errors and the agent's patterns, on messages in the forms that libraries print."""

import re
import time

import pytest

from airflow_mpi_provider.agent.output import patterns
from airflow_mpi_provider.runner.report import known_errors
from airflow_mpi_provider.runner.report.known_errors import match_known

CUDA = "RuntimeError: CUDA error: "
NCCL_WARN = "pod:71:90 [0] transport/net.cc:129 NCCL WARN "
NCCL_ERROR = (
    "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error\n"
    "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.\n"
    "Last error:\n"
)
NCCL_REMOTE = (
    "  what():  NCCL error: remote process exited or there was a network error, NCCL version 2.14.3\n"
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely."
)
PROCESS_GROUP = "[rank1]:[E101 10:00:00.0 ProcessGroupNCCL.cpp:616] [PG 0 Rank 1] "
GLOO = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] "
NETWORK = "torch.distributed.DistNetworkError: "
STORE = "torch.distributed.DistStoreError: "
RENDEZVOUS = "torch.distributed.elastic.rendezvous.api."
LOADER = "RuntimeError: DataLoader worker (pid 90) is killed by signal: "
ROCM_FAULT = "Memory access fault by GPU node-4 (Agent handle: 0x1000) on address 0x7f00. Reason: "
REDUCTION = "RuntimeError: Expected to have finished reduction in the prior iteration before a new one. "
NVLINK = f"{CUDA}Invalid access of peer GPU memory over nvlink or a hardware error"
NOT_READY = "Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"
ADAPTER = f"{NCCL_WARN}NET/IB : mlx5_0:1 async fatal event: local catastrophic error"
COMPLETION = "NET/IB : Got completion from peer 192.0.2.9<39138> with error 12, opcode 0, vendor err 129"
EFA_COMPLETION = f"{NCCL_WARN}NET/OFI Request 0x7f completed with error. RC: 103. Flags: 0. Error: "
PORT_IN_USE = (
    f"{NETWORK}The server socket has failed to listen on any local network address. port: 29500, "
    "useIpv6: false, code: -98, name: EADDRINUSE, message: address already in use"
)
CLIENT_TIMED_OUT = (
    f"{NETWORK}The client socket has timed out after 60000ms while trying to connect to (a, 1)."
)
DUMP_SIGNAL = (
    f"{PROCESS_GROUP}Received a dump signal due to a collective timeout from  rank 7 and we will try"
)
WATCHDOG_STUCK = (
    f"{PROCESS_GROUP}ProcessGroupNCCL's watchdog got stuck for 600 seconds without making progress"
)

# Each row has a message, words of its cause, and words of its advice.
MESSAGES = [
    (f"{CUDA}uncorrectable ECC error encountered", "the GPU is faulty", "restart_on"),
    (f"RuntimeError: {NOT_READY}", "not ready", "fabric manager"),
    (NVLINK, "NVLink", "no other rank ended first"),
    (ADAPTER, "adapter is faulty", "restart_on"),
    ("KeyError: 'LOCAL_RANK'", "torchrun's variables", "PyTorchJobOperator"),
    ("KeyError: 'RANK'", "torchrun's variables", "PyTorchJobOperator"),
    (PORT_IN_USE, "port", 'launch="per_pod"'),
    (
        "RuntimeError: The server socket has failed to bind to [::]:1 (errno: 98 - Address already in use).",
        "port",
        "MASTER_PORT",
    ),
    (
        "ValueError: You set `devices=2` and `num_nodes=1` in Lightning, but the product "
        "(2 * 1) does not match",
        "Lightning",
        "slots_per_worker",
    ),
    ("ValueError: Default process group has not been initialized, please", "without a", "init_process_group"),
    ("ValueError: trying to initialize the default process group twice!", "twice", "is_initialized"),
    ("RuntimeError: Distributed package doesn't have MPI built in.", "without MPI", "gloo"),
    (f"{RENDEZVOUS}RendezvousClosedError", "closed", "--rdzv-id"),
    (f"{NCCL_ERROR}Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "locked", "IPC_LOCK"),
    (
        f"{NCCL_WARN}NET/OFI Unable to register memory (type = 2) for device 0. "
        "RC: -12, Error: Cannot allocate memory",
        "locked",
        "IPC_LOCK",
    ),
    (f"{NCCL_ERROR}Call to ibv_reg_mr_iova2 failed with error Bad address", "registered", "GPUDirect"),
    (
        "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 512.00 MiB",
        "GPU ran out",
        "smaller batch",
    ),
    (f"{NCCL_ERROR}Cuda failure 2 'out of memory'", "GPU ran out", "smaller batch"),
    ("Queue 0x7f Aborting with error : HSA_STATUS_ERROR_OUT_OF_RESOURCES: The", "GPU's memory", "batch"),
    (f"{CUDA}forward compatibility was attempted on non supported HW", "driver is too old", "newer driver"),
    ("Failed to initialize NVML: Driver/library version mismatch", "different versions", "reboot"),
    (f"{CUDA}CUDA driver is a stub library", "stub", "LD_LIBRARY_PATH"),
    ("RuntimeError: HIP error: invalid device function", "no code", "gfx"),
    (f"{CUDA}no kernel image is available for execution on the device", "does not suit", "GPU model"),
    ("AssertionError: Torch not compiled with CUDA enabled", "without GPU support", "`image`"),
    ("RuntimeError: HIP error: no ROCm-capable device is detected", "no GPU", "amd.com/gpu"),
    ("ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!", "no GPU", '"gpu"'),
    (f"{NCCL_ERROR}Multiple Ranks are using the same GPU/Partition.", "ranks and GPUs", "slots_per_worker"),
    (f"{CUDA}CUDA-capable device(s) is/are busy or unavailable", "busy", "local rank"),
    ("RuntimeError: Cannot re-initialize CUDA in forked subprocess.", "forked", "spawn"),
    (f"{NCCL_ERROR}Cuda failure 'peer access is not supported between these two devices'", "reach", "P2P"),
    (f"{CUDA}device-side assert triggered", "assertion", "out of range"),
    (f"{ROCM_FAULT}Page not present or supervisor privilege.", "invalid address", "AMD_SERIALIZE_KERNEL"),
    (f"{CUDA}unspecified launch failure", "a CUDA call failed", "one node only"),
    (f"{CUDA}invalid configuration argument", "sizes", "empty"),
    (f"{CUDA}operation not permitted when stream is capturing", "CUDA graph", ".item()"),
    (f"{CUDA}CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", "cuBLAS", "smaller batch"),
    ("RuntimeError: unable to write to file </torch_9_1_0>: No space left on device (28)", "shm", "shm_size"),
    (f"{NCCL_ERROR}Error while creating shared memory segment /dev/shm/nccl-a (size 9)", "shm", "shm_size"),
    (
        f"{LOADER}Bus error. It is possible that dataloader's workers are out of shared memory.",
        "shm",
        "shm_size",
    ),
    ("RuntimeError: received 0 items of ancdata", "open files", "ulimit -n"),
    ("RuntimeError: can't start new thread", "thread", "OMP_NUM_THREADS"),
    (
        "RuntimeError: unable to mmap 64 bytes from file </torch_9>: Cannot allocate memory",
        "mapped",
        "map_count",
    ),
    (
        f"{LOADER}Killed. \nRuntimeError: DataLoader worker (pid(s) 90) exited unexpectedly",
        "memory",
        "`memory`",
    ),
    (f"{LOADER}Segmentation fault. ", "native code", "num_workers=0"),
    ("RuntimeError: DataLoader worker (pid(s) 90, 91) exited unexpectedly", "ended", "num_workers=0"),
    ("RuntimeError: DataLoader timed out after 5 seconds", "no batch", "storage"),
    ("RuntimeError: Pin memory thread exited unexpectedly", "pinning", "pin_memory"),
    ("RuntimeError: stack expects each tensor to be equal size, but got [3]", "sizes", "collate_fn"),
    (f"{REDUCTION}This error indicates that your training graph has changed", "first step", "static_graph"),
    (f"{REDUCTION}This error indicates that your module has parameters", "no gradient", "find_unused"),
    ("RuntimeError: Expected to mark a variable ready only once.", "twice", "use_reentrant"),
    (
        "RuntimeError: DDP expects same model across all ranks, but Rank 0 has",
        "different models",
        "same model",
    ),
    ("RuntimeError: Detected mismatch between collectives on ranks. Rank 1", "do not match", "same order"),
    ("  what():  [enforce fail at pair.cc:446] op.preamble.length <= op.nbytes. 8 vs 4", "match", "shapes"),
    ("RuntimeError: No backend type associated with device type cpu", "back end", "cpu:gloo"),
    ("RuntimeError: Expected all tensors to be on the same device, but got", "devices", "local rank"),
    (
        "RuntimeError: one of the variables needed for gradient computation "
        "has been modified by an inplace operation",
        "in place",
        "anomaly",
    ),
    ("RuntimeError: Trying to backward through the graph a second time", "twice", "Detach"),
    (f"{NCCL_REMOTE}\nLast error:\n{COMPLETION}", "InfiniBand", "fabric"),
    (
        f"{NCCL_WARN}NET/IB: Got completion from peer a with status=IBV_WC_RETRY_EXC_ERR(12)",
        "InfiniBand",
        "fabric",
    ),
    (f"{NCCL_ERROR}Call to ibv_modify_qp failed with 110 Connection timed out", "RoCE", "NCCL_IB_GID_INDEX"),
    (f"{NCCL_ERROR}NET/IB : Unable to open device mlx5_0", "cannot open", "pod.rdma"),
    (f"{EFA_COMPLETION}15 (Unreachable remote - never received a response)", "EFA", "security group"),
    (f"{EFA_COMPLETION}13 (Unresponsive remote (was previously responsive))", "EFA", "FI_LOG_LEVEL"),
    ("As a result, the Libfabric EFA provider is operating in", "forked", "FI_EFA_FORK_SAFE"),
    ("Libfabric EFA provider has encountered an internal error:", "EFA", "FI_LOG_LEVEL"),
    (f"{NCCL_ERROR}Failed to initialize any NET plugin", "no network", "pod.rdma"),
    (
        f"{NCCL_ERROR}Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2",
        "SHARP",
        "NCCL_NVLS_ENABLE",
    ),
    (f"{NCCL_ERROR}Bootstrap : no socket interface found", "interface", "NCCL_SOCKET_IFNAME"),
    ("RuntimeError: ifa != nullptr. Unable to find address for: ib0", "interface", "GLOO_SOCKET_IFNAME"),
    (f"{NCCL_ERROR}Mismatched NCCL version detected : rank 1 version 22105", "versions", "`image`"),
    (
        f"{NCCL_ERROR}ncclOsSocketStartConnect: connect to a<1> failed : No route to host",
        "connect",
        "NetworkPolicy",
    ),
    ("RuntimeError: Gloo connectFullMesh failed with Connection refused", "connect", "GLOO_SOCKET_IFNAME"),
    (CLIENT_TIMED_OUT, "rendezvous", "MASTER_ADDR"),
    (WATCHDOG_STUCK, "watchdog", "same collective calls"),
    (f"{GLOO}Timed out waiting 4000ms for recv operation to complete", "in vain", "same collective calls"),
    (DUMP_SIGNAL, "on another rank", "may be the one"),
    (NCCL_REMOTE, "lost its connection", "another rank"),
    (f"{NCCL_ERROR}Unknown NCCL Error", "NCCL failed", "NCCL_DEBUG"),
    ("RuntimeError: HIP error: invalid argument", "ROCm call", "AMD_SERIALIZE_KERNEL"),
    (f"{CUDA}unknown error", "a CUDA call failed", "CUDA_LAUNCH_BLOCKING"),
    ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried", "memory ran out", "`memory`"),
    (
        "RuntimeError: [enforce fail at inline_container.cc:603] . unexpected pos 700 vs 600",
        "disk",
        "has room",
    ),
    ("RuntimeError: PytorchStreamReader failed reading zip archive: failed finding", "incomplete", "rename"),
    ("_pickle.UnpicklingError: Weights only load failed.", "refused", "add_safe_globals"),
    ("RuntimeError: Attempting to deserialize object on CUDA device 7 but", "device", "map_location"),
    ("RuntimeError: Error(s) in loading state_dict for Net:", "does not fit", "module."),
    ("RuntimeError: Parent directory /out/run does not exist.", "folder", "mounts"),
    ("OSError: [Errno 28] No space left on device", "disk is full", "mounts"),
    ("OSError: [Errno 30] Read-only file system: '/.cache'", "read-only", "XDG_CACHE_HOME"),
    ("OSError: [Errno 116] Stale file handle", "network volume", "one rank"),
    ("ModuleNotFoundError: No module named 'x'", "module is missing", "requirements"),
    ("ModuleNotFoundError: No module named 'acme.train'", "module is missing", "another copy"),
    ("ImportError: libGL.so.1: cannot open shared object file", "library is missing", "LD_LIBRARY_PATH"),
    ("OSError: [Errno 8] Exec format error", "another processor", "architecture"),
    ("ImportError: /opt/ops.so: undefined symbol: _ZN3c104cuda", "another version", "PyTorch"),
    ("InvalidCxxCompiler: No working C++ compiler found in torch._inductor", "no compiler", "g++"),
    ("socket.gaierror: [Errno -2] Name or service not known", "did not resolve", "DNS"),
    (f"{GLOO}Connection closed by peer [192.0.2.9]:4100", "lost its connection", "finishes early"),
]

FAULTS = [
    f"{CUDA}uncorrectable ECC error",
    f"{CUDA}uncorrectable NVLink error detected during the execution",
    f"{PROCESS_GROUP}Process group watchdog thread terminated with exception: "
    "CUDA error: uncorrectable ECC error encountered",
    f"{NCCL_WARN}Cuda failure 214 'uncorrectable ECC error encountered'",
    f"{NCCL_WARN}Cuda failure 'system not yet initialized'",
    f"{NCCL_WARN}Cuda failure 'Invalid access of peer GPU memory over nvlink or a hardware error'",
    f"{NCCL_WARN}nvmlDeviceGetHandleByIndex(3) failed: GPU is lost",
    "RuntimeError: HIP error: uncorrectable ECC error encountered",
    "could not synchronize on CUDA context: CUDA_ERROR_ECC_UNCORRECTABLE",
    "uncorrectable ECC error",
    NVLINK,
    ADAPTER,
    f"RuntimeError: {NOT_READY}",
    f"/opt/torch/cuda/__init__.py:182: UserWarning: CUDA initialization: {NOT_READY}",
    "HW Exception by GPU node-4 (Agent handle: 0x1000aa00) reason :GPU Hang",
    "HW Exception by GPU node-4 (Agent handle: 0x1000aa00) reason :ECC",
    f"{ROCM_FAULT}DRAM ECC failure.",
    "GPU has fallen off the bus",
    "RuntimeError: device 3: GPU has fallen off the bus",
    "[812.3] NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.",
    "NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.",
    "Xid 48",
    "Unable to determine the device handle for GPU 0000:3B:00.0: GPU is lost.  Reboot the system",
    "pynvml.NVMLError_GpuIsLost: GPU is lost",
    "step 1 'a'\r" * 500 + f"{CUDA}uncorrectable ECC error encountered",
]

TIME_OUTS = [
    f"{PROCESS_GROUP}Watchdog caught collective operation timeout: WorkNCCL(SeqNum=54, OpType=ALLREDUCE)",
    f"{PROCESS_GROUP}Heartbeat monitor timed out! Process will be terminated after dumping debug info.",
    f"{PROCESS_GROUP}Work WorkNCCL(SeqNum=54) timed out in blocking wait.",
    WATCHDOG_STUCK,
    "torch.distributed.DistBackendError: NCCL timeout in: NCCLUtils.cpp:170",
    "RuntimeError: Operation timed out!",
    "[rank0]: RuntimeError: Operation timed out!",
    "Rank 0 failed with exit code 1: RuntimeError: Operation timed out! (it waited in vain)",
    f"{GLOO}Timed out waiting 4000ms for send operation to complete",
    f"{GLOO}Read timeout [192.0.2.9]:4100",
    "RuntimeError: Application timeout caused pair closure",
    "RuntimeError: [Rank 0]: Ranks 2 failed to pass monitoredBarrier in 4000 ms",
    "RuntimeError: Socket Timeout",
    f"{STORE}wait timeout after 4000ms, keys: /default_pg/0",
    f"{STORE}Timed out after 61 seconds waiting for clients. 1/2 clients joined.",
    f"{STORE}Timed out initializing process group in store based barrier on rank 0",
    CLIENT_TIMED_OUT,
    f"{RENDEZVOUS}RendezvousTimeoutError",
]

INNOCENT = [
    "uncorrectable ECC errors: 0",
    "uncorrectable ECC error count: 0",
    "uncorrectable ECC error detected: False",
    "health check: no uncorrectable ECC error encountered",
    "checked for Xid 79, found none",
    'sample 17: "the GPU has fallen off the bus"',
    "sample 17: the GPU has fallen off the bus",
    f'sample 18: "{CUDA}uncorrectable ECC error encountered"',
    "{'text': 'NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.'}",
    "ValueError: no label for 'GPU has fallen off the bus'",
    '    if "CUDA_ERROR_ECC_UNCORRECTABLE" in str(error):',
    "RuntimeError: logging system not yet initialized",
    "NVRM: Xid (PCI:0000:3b:00): 31, pid=71, MMU Fault",
    f"{CUDA}an illegal memory access was encountered",
    f"{CUDA}unspecified launch failure",
    f"{CUDA}the launch timed out and was terminated",
    f"{ROCM_FAULT}Page not present or supervisor privilege.",
    "HSA_STATUS_ERROR_EXCEPTION: An HSAIL operation resulted in a hardware exception.",
    f"{NCCL_WARN}NET/IB : mlx5_0:1 Got non-fatal async event: port active(9)",
    f"{NCCL_WARN}{COMPLETION}",
    "Operation timed out! retrying",
    "Operation timed out!",
    "caught RuntimeError: Operation timed out! retrying",
    "RuntimeError: DataLoader timed out after 5 seconds",
    "requests.exceptions.ReadTimeout: HTTPSConnectionPool(host='a', port=443): Read timed out.",
    'botocore.exceptions.ReadTimeoutError: Read timeout on endpoint URL: "a"',
    "TimeoutError: [Errno 110] Connection timed out",
    "round 2: 8 clients joined",
    "[c10d] The server socket on [::]:29500 has timed out, will retry.",
    DUMP_SIGNAL,
    f"{PROCESS_GROUP}Observed flight recorder dump signal from another rank via TCPStore.",
    f"{PROCESS_GROUP}Terminating the process after attempting to dump debug info, "
    "due to collective timeout or exception.",
]

HARMLESS = [
    "pod:71:71 [0] NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file",
    f'{NCCL_WARN}Missing "iommu=pt" from kernel command line which can lead to system instablity or hang!',
    f"{NCCL_WARN}NET/OFI aws-ofi-nccl initialization failed",
    "libfabric:71:1700000000::core:core:ofi_hmem_init():421<info> Hmem iface FI_HMEM_ZE not supported",
    "[1700000000.000000] [pod:70:0] ucp_worker.c:1783 UCX  INFO  ep_cfg[0]: tag(tcp/eth0)",
    "[W101 10:00:00.0 socket.cpp:204] [c10d] The hostname of the client socket cannot be retrieved. err=-3",
    "/opt/torchvision/io/image.py:13: UserWarning: libjpeg.so.9: cannot open shared object file",
    "  warnings.warn(",
]

ALL_ERRORS = (*known_errors.PROGRAM, *known_errors.LAUNCH, *known_errors.CLUSTER)
AGENT_PATTERNS = [value for name, value in vars(patterns).items() if re.fullmatch("[A-Z][A-Z_]+", name)]
ALL_PATTERNS = [*(error.pattern for error in ALL_ERRORS), *AGENT_PATTERNS]


def short(value):
    return value[-50:]


def error_for(message, table=known_errors.PROGRAM):
    known = match_known(table, ["step 10", *message.split("\n"), "goodbye"])
    return known[0] if known else None


@pytest.mark.parametrize(("message", "cause", "advice"), MESSAGES, ids=short)
def test_a_message_gets_its_cause_and_advice(message, cause, advice):
    error = error_for(message)
    assert cause in error.cause
    assert advice in error.advice


def test_every_error_of_a_program_is_the_first_match_for_some_message():
    reached = {error_for(message) for message, _, _ in MESSAGES}
    assert [error.cause for error in known_errors.PROGRAM if error not in reached] == []


@pytest.mark.parametrize("line", FAULTS, ids=short)
def test_a_hardware_fault_is_found_and_its_line_is_quoted(line):
    error, quoted = match_known(known_errors.NATIVE, ['loaded "train"', line, "goodbye"])
    assert "restart_on" in error.advice
    assert quoted == line
    assert re.search(patterns.HARDWARE, line)
    assert not re.search(patterns.HARMLESS, line)


@pytest.mark.parametrize("line", TIME_OUTS, ids=short)
def test_a_wait_in_vain_is_found_in_text_and_in_bytes(line):
    assert re.search(patterns.TIMED_OUT, line)
    assert re.search(patterns.TIMED_OUT.encode(), f"step 10\n{line}\ngoodbye\n".encode())
    assert re.search(patterns.SECONDARY_ERROR, line)


@pytest.mark.parametrize("line", INNOCENT, ids=short)
def test_an_innocent_line_is_neither_a_fault_nor_a_wait(line):
    for text in (line, f"ValueError: bad shard\n{line}\ngoodbye"):
        assert not re.search(f"{patterns.HARDWARE}|{patterns.TIMED_OUT}", text)


@pytest.mark.parametrize(
    ("line", "is_certain", "is_secondary"),
    [
        (f"{GLOO}Read error [192.0.2.9]:4100: Connection reset by peer", True, True),
        (f"{GLOO}Socket closed [192.0.2.9]:4100", True, True),
        (f"{NETWORK}Failed to recv, got 0 bytes. Connection was likely closed.", True, True),
        (f"{RENDEZVOUS}RendezvousConnectionError: The connection to the C10d store has failed.", True, True),
        (NCCL_REMOTE, True, True),
        (COMPLETION, False, True),
        (f"{EFA_COMPLETION}13 (Unresponsive remote (was previously responsive))", False, True),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", False, True),
        (CLIENT_TIMED_OUT, False, True),
        ("ConnectionRefusedError: [Errno 111] Connection refused", False, False),
        (PORT_IN_USE, False, False),
        (DUMP_SIGNAL, False, False),
    ],
)
def test_what_shows_that_a_peer_has_gone(line, is_certain, is_secondary):
    assert bool(re.search(patterns.PEER_GONE, line)) == is_certain
    assert bool(re.search(patterns.SECONDARY_ERROR, line)) == is_secondary


def test_only_the_nvlink_fault_may_come_from_a_killed_peer():
    matching = [line for line in FAULTS if re.search(patterns.MAYBE_PEER_KILLED, line)]
    assert matching == [line for line in FAULTS if "over nvlink" in line]


@pytest.mark.parametrize("line", HARMLESS, ids=short)
def test_a_line_of_a_healthy_run_is_harmless(line):
    assert re.search(patterns.HARMLESS, line)


def test_no_error_is_taken_for_harmless():
    messages = [*(message for message, _, _ in MESSAGES), *TIME_OUTS, "UserWarning: raised as an error"]
    lines = "\n".join(messages).splitlines()
    assert [line for line in lines if re.search(patterns.HARMLESS, line)] == []


def test_no_cause_makes_a_headline_look_like_a_victims():
    assert [error.cause for error in ALL_ERRORS if re.search(patterns.SECONDARY_ERROR, error.cause)] == []


@pytest.mark.parametrize(
    ("message", "explains_crash"),
    [
        (COMPLETION, True),
        ("UCX ERROR ibv_reg_mr(address=0x7f, length=4) failed: Cannot allocate memory", True),
        (
            "Unexpected bus error encountered in worker. This might be caused by insufficient shared memory",
            True,
        ),
        (f"{ROCM_FAULT}Unknown.", True),
        ("libnccl-net.so: cannot open shared object file: No such file or directory", False),
        ("No module named 'apex'", False),
        ("Name or service not known", False),
        ("max locked memory           (kbytes, -l) unlimited", False),
    ],
)
def test_what_can_explain_a_crash(message, explains_crash):
    assert bool(error_for(message, known_errors.NATIVE)) == explains_crash


def test_the_errors_that_explain_a_crash_keep_their_order():
    positions = [known_errors.PROGRAM.index(error) for error in known_errors.NATIVE]
    assert positions == sorted(positions)


def test_no_pattern_repeats_without_a_bound():
    for pattern in ALL_PATTERNS:
        without_escapes = re.sub(r"\\.", "x", pattern)
        without_classes = re.sub(r"\[\^?\]?[^]]*\]", "x", without_escapes)
        assert not re.search(r"[*+]|,\}", without_classes), pattern


@pytest.mark.parametrize("pattern", ALL_PATTERNS, ids=lambda pattern: pattern[:30])
def test_no_pattern_is_slow_on_hostile_input(pattern):
    """The input repeats each piece of the pattern's own text, so that a match keeps starting and failing."""
    search = re.compile(pattern).search
    pieces = set(re.findall(r"[A-Za-z][\w /:-]{3,}", pattern))
    for piece in (*pieces, "a", "1", " ", "\n", "[", "a:1", "Error: ", "NET/OFI register memory "):
        line = (piece * 1000)[:1000]
        for text in (line * 20, f"{line}\n" * 20):
            started = time.thread_time()
            search(text)
            assert time.thread_time() - started < 0.5, piece
