"""A stand-in for ``nvidia-smi --query-gpu``, whose GPUs a test can break while a job runs.

The script reads the file ``$NVIDIA_SMI_STATE/$AIRFLOW_MPI_NODE``, or else ``$NVIDIA_SMI_STATE/default``.
Without either it reports two healthy GPUs. `Gpus.set` writes these files, and a rank can also write them.
Each line is one of these:

    count N                    the number of GPUs; 0 gives "No devices were found"
    value INDEX FIELD TEXT     a cell; INDEX may be "all"
    lost INDEX                 "Unable to determine the device handle" in place of that row
    unknown FIELD              a field that this driver is too old for
    delay SECONDS              the time before the answer
    hang                       no answer
"""

import os
from pathlib import Path
from typing import NamedTuple

VARIABLE = "NVIDIA_SMI_STATE"
SCRIPT = r"""#!/bin/sh
set -f
folder=${NVIDIA_SMI_STATE:-/nonexistent}
state=$folder/${AIRFLOW_MPI_NODE:-default}
[ -f "$state" ] || state=$folder/default
settings=$(cat "$state" 2>/dev/null)
{ echo "${AIRFLOW_MPI_NODE:-default} $$ $*" >>"$folder/calls"; } 2>/dev/null

fields= format=
for argument; do
    case $argument in
        --query-gpu=*) fields=$(IFS=,; echo ${argument#*=}) ;;
        --format=*) format=${argument#*=} ;;
    esac
done
if [ -z "$fields" ] || [ -z "$format" ]; then
    echo "This stand-in needs --query-gpu=FIELDS and --format=csv."
    exit 2
fi

count=2 lost= unknown=
while read -r word rest; do
    case $word in
        count) count=$rest ;;
        lost) lost="$lost $rest" ;;
        unknown) unknown="$unknown $rest" ;;
        delay) sleep "$rest" ;;
        hang) exec sleep 600 ;;
    esac
done <<END
$settings
END

# Sets the value and the unit of field $2 of GPU $1, and fails if there is no such field.
look_up() {
    unit=
    case "$unknown " in *" $2 "*) return 1 ;; esac
    case $2 in
        index) value=$1 ;;
        count) value=$count ;;
        uuid | gpu_uuid) value=GPU-00000000-0000-0000-0000-00000000000$1 ;;
        name | gpu_name) value="NVIDIA H100 80GB HBM3" ;;
        driver_version) value=590.48.01 ;;
        pci.bus_id | gpu_bus_id) value=00000000:0$1:00.0 ;;
        memory.total | memory.free) value=81559 unit=MiB ;;
        memory.used | memory.reserved) value=0 unit=MiB ;;
        utilization.*) value=0 unit=% ;;
        temperature.*) value=30 ;;
        ecc.errors.*) value=0 ;;
        remapped_rows.pending | remapped_rows.failure) value=No ;;
        gpu_recovery_action) value=None ;;
        timestamp | serial | pstate | compute_* | *_mode | *_version | clocks* | fan.* | pci.* | pcie.* | \
            power.* | ecc.mode.* | mig.* | fabric.* | remapped_rows.* | retired_pages.*) value="[N/A]" ;;
        *) return 1 ;;
    esac
    while read -r word of_gpu of_field text; do
        case "$word $of_gpu $of_field" in "value $1 $2" | "value all $2") value=$text ;; esac
    done <<END
$settings
END
    case $format in *nounits*) unit= ;; esac
}

header=
for field in $fields; do
    if ! look_up 0 "$field"; then
        printf 'Field "%s" is not a valid field to query.\n\n' "$field"
        exit 2
    fi
    header="$header, $field${unit:+ [$unit]}"
done
if [ "$count" = 0 ]; then
    echo "No devices were found"
    exit 6
fi
case $format in *noheader*) ;; *) echo "${header#, }" ;; esac

gpu=0 code=0
while [ "$gpu" -lt "$count" ]; do
    case "$lost " in
        *" $gpu "*)
            echo "Unable to determine the device handle for GPU$gpu: 0000:0$gpu:00.0: Unknown Error"
            code=15
            ;;
        *)
            row=
            for field in $fields; do
                look_up "$gpu" "$field"
                case $value in [0-9]*) value="$value${unit:+ $unit}" ;; esac
                row="$row, $value"
            done
            printf '%s\n' "${row#, }"
            ;;
    esac
    gpu=$((gpu + 1))
done
exit $code
"""


class Call(NamedTuple):
    node: str
    pid: int
    arguments: str


class Gpus:
    """A folder with the stand-in's state, and with the stand-in itself in ``bin``."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.program = self.folder / "bin" / "nvidia-smi"
        self.program.parent.mkdir(parents=True, exist_ok=True)
        self.program.write_text(SCRIPT)
        self.program.chmod(0o755)
        # A pod may run as another user.
        (self.folder / "calls").touch()
        (self.folder / "calls").chmod(0o666)

    def environment(self, seen_at=None, path=os.defpath):
        """The variables with which a process uses the stand-in.

        :param seen_at: where a pod has this folder mounted.
        :param path: the rest of PATH.
        """
        folder = seen_at or self.folder
        return {VARIABLE: str(folder), "PATH": f"{folder}/bin:{path}"}

    def set(self, values=(), *, node="default", gpu="all", count=2, lost=(), unknown=(), delay=0, hang=False):
        """Replace a node's whole state. Without arguments its GPUs are healthy.

        :param values: the cells of `gpu`, by their fields.
        """
        lines = [f"count {count}"]
        lines += [f"value {gpu} {field} {value}" for field, value in dict(values).items()]
        lines += [f"lost {index}" for index in lost]
        lines += [f"unknown {field}" for field in unknown]
        if delay:
            lines.append(f"delay {delay}")
        if hang:
            lines.append("hang")
        draft = self.folder / f"{node}.draft"
        draft.write_text("".join(f"{line}\n" for line in lines))
        draft.replace(self.folder / node)

    def calls(self):
        lines = (self.folder / "calls").read_text().splitlines()
        return [Call(node, int(pid), rest) for node, pid, rest in (line.split(" ", 2) for line in lines)]
