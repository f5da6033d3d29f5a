# Sourced after `setup`, here and by the local back end: installs `requirements`, and makes `code` a checkout.
# am_run is a private folder, am_code the code's, and am_code_script the file that the command starts with.
am_python=$(command -v python3 || command -v python || true)

if [ -n "${AIRFLOW_MPI_REQUIREMENTS-}" ]; then
    [ -n "$am_python" ] || { echo "airflow-mpi: no Python on PATH to install the requirements for" >&2; exit 1; }
    # An environment on top of this Python's, so that pip sees what is installed and need write nothing there.
    am_packages=$("$am_python" -c 'import os, site, sys, venv
venv.create(sys.argv[1], symlinks=True)
folder = os.path.join(sys.argv[1], "lib", "python%d.%d" % sys.version_info[:2], "site-packages")
earlier = [path for path in sys.path if path.endswith("-packages")]
with open(os.path.join(folder, "image.pth"), "w") as file:
    file.write("import site; list(map(site.addsitedir, %r))\n" % earlier)
print(folder)' "$am_run/requirements")
    am_python=$am_run/requirements/bin/python
    {
        "$am_python" -m pip install --disable-pip-version-check --no-cache-dir --no-input --progress-bar off \
            -r "$AIRFLOW_MPI_REQUIREMENTS" 2>&1 && : >"$am_run/installed" || true
    } | tee "$am_run/pip.log"
    if [ ! -e "$am_run/installed" ]; then
        am_why=$(grep -e '^ERROR' -e '^Failed to build' -e 'No module named pip' "$am_run/pip.log" | tail -n 2 | tr '\n' ' ')
        am_last=$(sed -n -e 's/^Collecting \([^ ]*\).*/\1/p' -e 's/^Processing \([^ ]*\).*/\1/p' "$am_run/pip.log" | tail -n 1)
        echo "airflow-mpi: the requirements could not be installed: ${am_why:-pip failed at $am_last}" >&2
        exit 1
    fi
    export PATH="$am_run/requirements/bin:$PATH" PYTHONPATH="$am_packages${PYTHONPATH:+:$PYTHONPATH}"
fi

if [ -n "$am_code" ] && [ -d "$am_code" ]; then
    # Only if none of its modules would hide one that the program finds now.
    if [ -n "$am_python" ] && (cd / && "$am_python" -c 'import importlib.util, os, sys
code = sys.argv[1]
names = [name[:-3] for name in os.listdir(code) if name.endswith(".py")]
names += [name for name in os.listdir(code) if os.path.isfile(os.path.join(code, name, "__init__.py"))]
found = (importlib.util.find_spec(name) for name in names if name.isidentifier() and not name.startswith("__"))
sys.exit(any(spec and spec.origin for spec in found))' "$am_code" 2>/dev/null); then
        export PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}$am_code"
    fi
    if [ -n "$am_code_script" ] && [ ! -e "$am_code_script" ] && [ -e "$am_code/$am_code_script" ]; then
        cd "$am_code"
    elif [ -n "$am_code_links" ] && [ -w "${am_code%/code}/" ]; then
        for am_entry in "$am_code"/*; do
            am_link=${am_code%/code}/${am_entry##*/}
            [ -e "$am_link" ] || ln -s "$am_entry" "$am_link" 2>/dev/null || true
        done
    fi
fi
