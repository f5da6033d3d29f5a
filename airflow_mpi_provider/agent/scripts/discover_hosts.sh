#!/bin/sh
# Prints the hostfile's pods that can host ranks now, for elastic programs.
hostfile=${0%/*}/hostfile
run=/run/airflow-mpi

is_up() {
    if [ -d "$run/ready" ]; then
        # The lead is there itself, and knows which workers it has reached and not lost.
        [ "$1" = localhost ] || [ "$1" = "$(uname -n)" ] || { [ -e "$run/ready/$1" ] && [ ! -e "$run/drained/$1" ]; }
    else
        # An init container runs before that is known.
        getent hosts "$1" >/dev/null
    fi
}

# MPIJob v1, whose hostfile has bare names, prints the slots too.
if grep -q '\.svc' "$hostfile"; then with_slots=; else with_slots=1; fi
while IFS=' :' read -r host slots; do
    if is_up "$host"; then echo "$host${with_slots:+:${slots#slots=}}"; fi
done <"$hostfile"
