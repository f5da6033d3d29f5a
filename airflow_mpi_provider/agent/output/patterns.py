"""What the agent and the failure report both look for in a job's output."""

HARDWARE = (
    r"uncorrectable (?:ECC|NVLink) error|fallen off the bus|CUDA_ERROR_ECC_UNCORRECTABLE|GPU is lost"
    r"|cudaErrorECCUncorrectable|\bXid(?: \([\w:.]{1,30}\))?:? (?:48|6[234]|7[49]|9[245]|119|120|140)\b"
)
"""Other Xid numbers, such as 13, 31 and 43, are the program's own faults."""
TIMED_OUT = (
    r"collective operation timeout|Timed out waiting \d{1,12}ms for (?:recv|send)|Operation timed out!"
    r"|monitoredBarrier in \d|Timed out after \d{1,9} seconds waiting for clients|wait timeout after \d"
)
"""What a rank says when it has waited for another in vain."""
SECONDARY_ERROR = (
    r"Connection (?:reset|closed) by (?:peer|remote)|Broken pipe|remote process exited|ncclRemoteError"
    r"|Horovod has been shut down|NCCL communicator was aborted|MPI_ERR_PROC_(?:FAILED|ABORTED)"
    rf"|{TIMED_OUT}|DistNetworkError|KeyboardInterrupt|connectFullMesh failed"
    r"|Failed to recv, got 0 bytes"
    r"|client socket has timed out|\d clients joined"
)
"""What a healthy rank says when another has gone."""
STALL_WARNING = (
    r"One or more tensors were submitted to be reduced|^(?:Missing|Stalled) ranks:"
    r"|^\d{1,7}!?: \[[\w./, -]*\]$"
)
"""Horovod repeats this for as long as a job hangs."""
TAG = r"(?:\[(?:[^][ ]{1,100},)?\d{1,7}\]<(?:stdout|stderr|output)>:|\[rank \d{1,7}\] )"
