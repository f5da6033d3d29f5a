#!/usr/bin/env bash
# The job runs this once for each rank, with the variables that torchrun would set.
set -euo pipefail

export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
exec python -m trainer.train "$@"
