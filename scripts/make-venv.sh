#!/usr/bin/env bash
# Make .venv, unless it is there and its Python is new enough. Usage: make-venv.sh LEAST_MINOR_VERSION [PYTHON]
# The script uses PYTHON if it is given, or else a Python on this machine, or else one that uv downloads.
# It must also run on bash 3.2, which macOS ships.
set -euo pipefail
least=$1
named=${2:-}
UV_VERSION=0.13.8

if [ "$(uname -sm)" = "Darwin x86_64" ]; then
    echo "Ray has no build for Intel Macs, so vmsweep cannot be installed here. Install it on a Linux machine." >&2
    echo "If this Mac has Apple silicon, use a terminal that does not run under Rosetta." >&2
    exit 2
fi

# Succeed if the given Python has a supported version and the modules that vmsweep needs.
is_suitable() {
    "$1" -c "import ensurepip, sqlite3, ssl, sys; sys.exit(not (3, $least) <= sys.version_info < (3, 15))" 2> /dev/null
}

find_python() {
    local version candidate
    for version in 3.12 3.13 3.14 3.11; do
        # pyenv's shims fail for a version that is not selected, so its folders are searched too.
        for candidate in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python \
            "${UV_PYTHON_INSTALL_DIR:-${XDG_DATA_HOME:-$HOME/.local/share}/uv/python}/cpython-$version".*/bin/python; do
            if is_suitable "$candidate"; then
                echo "$candidate"
                return
            fi
        done
    done
    return 1
}

# uv checks the download against a checksum that it carries. The system's Python and the PATH stay as they are.
download_python() (
    tools=$(mktemp -d)
    trap 'rm -rf "$tools"' EXIT
    python3 -m venv "$tools" &&
        "$tools/bin/python" -m pip install --quiet --disable-pip-version-check --only-binary :all: "uv==$UV_VERSION" &&
        "$tools/bin/uv" python install --no-bin 3.13
)

if [ -x .venv/bin/pip ] && is_suitable .venv/bin/python; then
    exit 0
fi

if [ -n "$named" ]; then
    python=$named
    if ! is_suitable "$python"; then
        echo "PYTHON=$python is not a Python from 3.$least to 3.14 that has the modules venv, sqlite3 and ssl." >&2
        exit 2
    fi
elif ! python=$(find_python); then
    # Debian and Ubuntu ship Python without this module, which the download needs too.
    if command -v apt-get > /dev/null && ! python3 -c "import ensurepip" 2> /dev/null; then
        echo "Python cannot make environments here. First run: sudo apt-get install python3-venv" >&2
        exit 2
    fi
    echo "This machine has no Python from 3.$least to 3.14. Downloading Python 3.13 for your user, with uv."
    if ! download_python || ! python=$(find_python); then
        echo "Python could not be downloaded. Install one from 3.$least to 3.14, and add PYTHON=PATH to the command." >&2
        exit 2
    fi
fi

if [ -x .venv/bin/pip ]; then
    echo "Moving .venv to .venv.old, because its Python will not do. Install again any packages that you added to it."
    rm -rf .venv.old
    mv .venv .venv.old
fi
echo "Making .venv with $("$python" --version)"
"$python" -m venv --clear .venv
