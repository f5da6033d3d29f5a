#!/bin/sh
# Prints the hostfile's pods that can host ranks now, for elastic programs.
hostfile=${0%/*}/hostfile ready=/run/airflow-mpi/ready
# MPIJob v1, whose hostfile has bare names, prints the slots too.
grep -q '\.svc' "$hostfile" && with_slots= || with_slots=1
while IFS=' :' read -r host slots; do
    if [ -d "$ready" ]; then
        [ "$host" = localhost ] || [ "$host" = "$(uname -n)" ] || [ -e "$ready/${host%%.*}" ] || continue
    else
        # An init container runs before the lead knows which workers it has reached.
        getent hosts "$host" >/dev/null || continue
    fi
    echo "$host${with_slots:+:${slots#slots=}}"
done <"$hostfile"
