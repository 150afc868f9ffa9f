#!/usr/bin/env bash
# Make .venv, unless it is there: with the Python named, or else 3.12 or 3.13 if this machine has one, or 3.11.
set -euo pipefail
[ -x .venv/bin/pip ] && exit 0

find_python() {
    local version candidate
    for version in 3.12 3.13 3.11; do
        # pyenv's shims fail for a version that is not selected, so its folders are searched too.
        for candidate in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python; do
            if "$candidate" -c 'import ensurepip, sqlite3, ssl' 2> /dev/null; then
                echo "$candidate"
                return
            fi
        done
    done
    echo "vmsweep needs Python 3.11 to 3.13, with venv. Run 'make system', or name one: make PYTHON=PATH" >&2
    return 2
}

python=${1:-$(find_python)}
echo "Making .venv with $("$python" --version)"
"$python" -m venv --clear .venv
