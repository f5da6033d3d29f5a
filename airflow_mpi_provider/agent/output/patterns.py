"""What the agent and the failure report both look for in a job's output.

The patterns are ASCII, need no flags and have no capturing groups, so they can be encoded and joined.
"""

_LINE_START = r"(?<![^\r\n])"
_LINE_END = r"(?![^\r\n])"
_NO_QUOTES = r"""[^"'\r\n]"""
_OUTSIDE_QUOTES = rf"{_LINE_START}{_NO_QUOTES}{{0,1000}}?"
"""Text behind a quotation mark may be a data sample or a line of source code."""
_NCCL_QUOTE = r"(?:Cuda|HIP) failure:? (?:\d{1,4} )?'"
"""NCCL and RCCL put the runtime's message in quotation marks."""

_RUNTIME_FAULT = (
    rf"(?:{_NCCL_QUOTE}|(?<![Nn]o ))uncorrectable (?:ECC error encountered|NVLink error detected)(?!:)"
    r"|CUDA_ERROR_(?:ECC|NVLINK)_UNCORRECTABLE|cudaError(?:ECC|Nvlink)Uncorrectable|hipErrorECCNotCorrectable"
)
_ROCM_FAULT = (
    r"HW Exception by GPU node-\d.{0,80}reason ?: ?(?:GPU Hang|ECC)"
    r"|Memory access fault by GPU node-\d.{0,150}Reason: [DS]RAM ECC failure"
)
_ERROR_LABEL = (
    r"(?:Error(?:_\w{1,30})?|Exception|(?:CUDA|HIP|nvml) error|failed|NVRM): "
    r"|failed to |Unable to determine the device handle"
)
_XID = r"\bXid(?: \([\w:.]{1,30}\))?:? (?:48|6[234]|7[49]|9[245]|119|120|140)\b"
"""Other Xid numbers, such as 13, 31 and 43, are the program's own faults."""
_FAULT_IN_WORDS = (
    rf"(?:{_LINE_START}|(?:{_ERROR_LABEL}){_NO_QUOTES}{{0,200}}?)"
    r"(?:(?:GPU has )?fallen off the bus|GPU is lost|GPU requires (?:reset|restart)"
    rf"|uncorrectable (?:ECC|NVLink) error\.?{_LINE_END}|{_XID})"
)
"""Ordinary text can hold these words, so they count only at the start of a line or in an error message."""
_PEER_MEMORY_FAULT = r"Invalid access of peer GPU memory over nvlink|cudaErrorContained|CUDA_ERROR_CONTAINED"
_NOT_READY = (
    rf"(?:(?:Error 802|CUDA error): |{_NCCL_QUOTE})system not yet initialized"
    r"|CUDA_ERROR_SYSTEM_NOT_READY|cudaErrorSystemNotReady"
)
_ADAPTER_FAULT = r"NET/IB ?: \S{1,80} async fatal event: "
_FOUND_BY_THE_AGENT = r"^airflow-mpi: pod \S{1,253} on node \S{1,253} has a faulty GPU: "
"""Airflow learns of it only from the log if each pod's agent works alone."""

GPU_NOT_READY = rf"{_OUTSIDE_QUOTES}(?:{_NOT_READY})"
"""The part of HARDWARE that is CUDA's error 802."""
NVLINK_FAULT = rf"{_OUTSIDE_QUOTES}(?:{_NCCL_QUOTE})?(?:{_PEER_MEMORY_FAULT})"
"""The part of HARDWARE that is also MAYBE_PEER_KILLED."""
ADAPTER_FAULT = rf"{_OUTSIDE_QUOTES}{_ADAPTER_FAULT}"
"""The part of HARDWARE that is a fatal error of a whole InfiniBand adapter."""
HARDWARE = (
    rf"{_OUTSIDE_QUOTES}(?:{_RUNTIME_FAULT}|{_ROCM_FAULT}|{_FAULT_IN_WORDS})"
    rf"|{GPU_NOT_READY}|{NVLINK_FAULT}|{ADAPTER_FAULT}|{_FOUND_BY_THE_AGENT}"
)
"""What shows that a node's hardware is faulty. An error that a bug can cause too does not belong here."""

START_TIMED_OUT = (
    r"Timed out after \d{1,9} seconds waiting for clients|client socket has timed out"
    r"|TCP client failed to connect/validate to host \S{1,300} - timed out"
    r"|Timed out initializing process group|timed out waiting for all \d{1,7} members to join"
    r"|api\.RendezvousTimeoutError"
)
"""The part of TIMED_OUT that says that the ranks never all met."""
WATCHDOG_STUCK = (
    r"Heartbeat monitor timed out!|watchdog got stuck for \d|due to ProcessGroupNCCL watchdog hang"
)
"""The part of TIMED_OUT that says that PyTorch's NCCL watchdog was itself blocked."""
_NCCL_TIMED_OUT = r"collective operation timeout|timed out in blocking wait|NCCL timeout in: "
_GLOO_TIMED_OUT = (
    r"Timed out waiting \d{1,12}ms for (?:recv|send)|Application timeout caused pair closure"
    r"|gloo/.{0,200}\] (?:Read|Write|Send|Connect) timeout |monitoredBarrier (?:in|after) \d"
)
_STORE_TIMED_OUT = (
    r"wait timeout after \d{1,12} ?ms|Wait timeout for key\(s\)|Timeout waiting for key: "
    r"|Timed out waiting on barrier on rank"
)
_SHORT_TIMED_OUT = (
    r"(?:RuntimeError|Dist(?:Backend|Store|Network)Error|got error|what\(\)): {1,2}"
    rf"""(?:Operation timed out!|Socket Timeout)(?:{_LINE_END}|(?="| \())"""
)
"""A program may log these words too, so they must be an exception's whole message. A report's headline
follows them with a quotation mark or a bracket."""
TIMED_OUT = (
    f"{START_TIMED_OUT}|{WATCHDOG_STUCK}|{_NCCL_TIMED_OUT}|{_GLOO_TIMED_OUT}|{_STORE_TIMED_OUT}"
    f"|{_SHORT_TIMED_OUT}"
)
"""What a rank says when it has waited for another in vain.

The flight recorder's dump signal is left out, because the rank that hangs receives it too.
"""

PEER_GONE = (
    r"Connection closed by (?:peer|remote)|connectFullMesh failed"
    r"|gloo/.{0,200}(?:Connection reset by peer|Broken pipe|Socket (?:unexpectedly )?closed)"
    r"|remote process exited|ncclRemoteError|NCCL communicator was aborted"
    r"|Failed to (?:recv, got|send, sent) 0 bytes|DistNetworkError(?!: The (?:server|client) socket)"
    r"|RendezvousConnectionError|Horovod has been shut down|MPI_ERR_PROC_(?:FAILED|ABORTED)"
)
"""What a library for collectives says when another rank has gone."""
MAYBE_PEER_GONE = (
    r"Connection reset by (?:peer|remote)|Broken pipe|KeyboardInterrupt|client socket has failed to connect"
    r"|(?:gloo/|[Ss]ocket(?:Start|Poll)Connect).{0,200}Connection refused"
    r"|NET/IB ?: Got completion (?:from peer|with error)|Unresponsive (?:remote|receiver)|Unreachable remote"
    r"|Connection was reset by remote peer|Bad queue pair \(QP\) number"
)
"""What a rank may say when another has gone, but also for a reason of its own."""
MAYBE_PEER_KILLED = _PEER_MEMORY_FAULT
"""A hardware fault, unless the rank whose memory this one had mapped was killed first."""
SECONDARY_ERROR = f"{PEER_GONE}|{TIMED_OUT}|{MAYBE_PEER_GONE}"
"""What a healthy rank says when another has gone or hangs."""

_LOW_LOG_LEVELS = (
    r"NCCL (?:INFO|TRACE) |libfabric:\d.{0,200}<(?:info|trace|debug)> |UCX {1,2}(?:INFO|DIAG|DEBUG|TRACE) "
)
_RCCL_TUNING = r'NCCL WARN (?:NUMA auto balancing enabled|Missing "(?:iommu=pt|HSA_FORCE_FINE_GRAIN_PCIE=1)")'
_NO_EFA = (
    r"NCCL WARN NET/OFI (?:aws-ofi-nccl initialization failed|Failed to initialize \w{1,20} protocol"
    r"|Unable to find a protocol that worked)"
)
"""NCCL uses another network on a node without EFA."""
_C10D_WARNINGS = (
    r"\[W.{0,80}\[c10d\] The (?:hostname of the client socket cannot be retrieved"
    r"|(?:client|server) socket cannot be initialized|IPv[46] network addresses of )"
    r"|TORCHELASTIC_USE_AGENT_STORE is enabled so ignoring the error"
    r"|destroy_process_group\(\) was not called before program exit"
)
_PYTHON_WARNING = (
    r"(?m:^)(?:\[[\w ]{1,20}\]:? )?"
    r"(?:\S{1,500}:\d{1,7}: \w{0,60}Warning: (?!CUDA initialization)|  warn(?:ings\.warn)?\()"
)
"""PyTorch's warning about CUDA's initialization is kept, because it alone says why no GPU can be used."""
HARMLESS = f"{_LOW_LOG_LEVELS}|{_RCCL_TUNING}|{_NO_EFA}|{_C10D_WARNINGS}|{_PYTHON_WARNING}"
"""Lines that libraries print in a healthy run too, and that are no part of a rank's last output."""

STALL_WARNING = (
    r"One or more tensors were submitted to be reduced|^(?:Missing|Stalled) ranks:"
    r"|^\d{1,7}!?: \[[\w./, -]{0,100000}\]$"
)
"""Horovod repeats this for as long as a job hangs."""
TAG = r"(?:\[(?:[^][ ]{1,100},)?\d{1,7}\]<(?:stdout|stderr|output)>:|\[rank \d{1,7}\] )"
