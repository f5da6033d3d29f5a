# Sourced after `setup`: installs `requirements`, and makes `code` a checkout. It has the user's PATH.
. "$am_home/settings.sh"
am_python=$(command -v python3 || command -v python || true)

am_install() {
    [ -n "$am_python" ] || { echo "airflow-mpi: no Python on PATH to install the requirements for" >&2; exit 1; }
    am_packages=$("$am_python" "$am_home/prepare.py" install "$AIRFLOW_MPI_REQUIREMENTS" "$am_run/requirements" "$am_code_folder")
    am_python=$am_run/requirements/bin/python
    export PATH="$am_run/requirements/bin:$PATH" PYTHONPATH="$am_packages${PYTHONPATH:+:$PYTHONPATH}"
}

am_extend_python_path() {
    [ -z "${AIRFLOW_MPI_REQUIREMENTS-}" ] || am_installs_code=
    "$am_python" "$am_home/prepare.py" code_path "$am_code_folder" "$am_run" \
        "$am_code_script" "$am_code_modules" "$am_installs_code" 2>/dev/null || return 0
    IFS= read -r am_entries <"$am_run/code-path"
    export PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}$am_entries"
    while IFS= read -r am_note; do printf 'airflow-mpi: %s\n' "$am_note" >&2; done <"$am_run/code-notes"
}

am_utility() (PATH=/usr/bin:/bin:$PATH && exec "$@")

# am_link FROM TO: links the entries of one folder into another. ln passes over those that exist there already.
am_link() {
    am_utility sh -c '
        from=$1 to=$2
        set --
        for entry in "$from"/* "$from"/.[!.]*; do [ ! -e "$entry" ] || [ "$entry" = "$from/.git" ] || set -- "$@" "$entry"; done
        exec ln -s "$@" "$to"' sh "$1" "$2" 2>/dev/null || true
}

am_link_code() {
    # mpirun tells every pod the lead's folder, and the lead may run as another user.
    am_utility mkdir "$am_run/root"
    if [ -w "$am_working_folder" ] || [ "$PWD" != / ]; then
        am_link "$am_code_folder" "$am_working_folder"
        return
    fi
    # This user cannot write to /, so a folder of links takes its place.
    am_link "" "$am_run/root"
    am_link "$am_code_folder" "$am_run/root"
    cd "$am_run/root"
    # `python -m` would find these in the working folder before the image's modules.
    [ ! -e "$am_run/code-clashes" ] || while IFS= read -r am_entry; do
        [ -e "/$am_entry" ] || am_utility rm -f "$am_entry"
    done <"$am_run/code-clashes"
}

[ -z "${AIRFLOW_MPI_REQUIREMENTS-}" ] || am_install
if [ -d "$am_code_folder" ]; then
    am_working_folder=${am_code_folder%code}
    [ -z "$am_python" ] || am_extend_python_path
    if [ -n "$am_code_script" ] && [ ! -e "$am_code_script" ] && [ -e "$am_code_folder/$am_code_script" ]; then
        cd "$am_code_folder"
    else
        am_starts_in_code=
        if [ -e "$am_run/module-in-src" ] && [ . -ef "$am_working_folder" ]; then am_starts_in_code=1; fi
        [ -z "$am_code_links" ] || am_link_code
        [ -z "$am_starts_in_code" ] || cd "$am_code_folder"
    fi
fi
