"""Clean up after a local Ray once the process that owns it has ended, even by SIGKILL. Usage: janitor.py FOLDER.

Ray's main processes die with their owner, but its workers take seconds and its agents a minute. The janitor finds them
by the log that each holds open for writing in the cluster's private folder.
"""

import contextlib
import os
import shutil
import sys

import psutil


def main(folder: str) -> None:
    owner = os.getppid()
    sys.stdin.read()  # This returns when the owner's end of the pipe closes.
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            written = (file.path for file in process.open_files() if getattr(file, "mode", "r") != "r")
            if process.pid != owner and any(path.startswith(f"{folder}/") for path in written):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(os.path.realpath(sys.argv[1]))
