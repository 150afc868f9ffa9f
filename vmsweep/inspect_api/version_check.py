"""Check once that an untested version of Inspect behaves as vmsweep expects.

vmsweep patches a few of Inspect's functions. If a release stopped calling one, nothing would fail: a limit would not
hold, or our failure would become a score. So a short trial runs first, and its passes are kept in the cache.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

from vmsweep.common import paths, secrets
from vmsweep.common.errors import Unavailable
from vmsweep.common.hashing import fingerprint
from vmsweep.inspect_api import inspect_private
from vmsweep.inspect_api.inspect_private import Feature, Unsupported

TIMEOUT_SECONDS = 300
# This module runs in a process of its own, since it patches Inspect and runs evals.
_TRIALS_MODULE = "vmsweep.cli.inspect_trials"
_PACKAGE = Path(__file__).parents[1]


def require_for_sweep(rescores: bool, adds_scorer: bool, note: Callable[[str], None]) -> None:
    """Require what a driver needs. Scoring again with no new scorer only writes the logs anew."""
    features: list[Feature] = ["reading", "writing"]
    if adds_scorer or not rescores:
        features += ["planning", "episodes", "sandbox"]
    if adds_scorer:
        features.append("rescoring")
    require(features, note)


def require(features: Sequence[Feature], note: Callable[[str], None] = lambda text: None) -> None:
    """Raise `Unsupported` unless each of these features works with the installed Inspect."""
    for feature in features:
        inspect_private.require(feature)
    installed = version("inspect-ai")
    if installed in inspect_private.TESTED_VERSIONS:
        return
    folder = paths.cache() / "inspect-checks" / _cache_key(installed)
    if all((folder / feature).exists() for feature in features):
        return
    note(f"Checking Inspect {installed}, with which this vmsweep has not been tested. That is done once.")
    problems = run_trials()
    with contextlib.suppress(OSError):  # If the cache cannot be written, the trials run again next time.
        folder.mkdir(parents=True, exist_ok=True)
        for feature, problem in problems.items():
            if problem is None:
                (folder / feature).touch()
    for feature in features:
        if problem := problems[feature]:
            raise Unsupported.of(feature, secrets.redact(problem))


def run_trials() -> dict[Feature, str | None]:
    """Return what went wrong with each feature, or None where nothing did."""
    # The user's settings for Inspect, such as a default model or a required hook, are not to affect the result.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("INSPECT_")}
    environment |= {"INSPECT_DISPLAY": "none", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with tempfile.TemporaryDirectory(prefix="vmsweep-trials-") as folder:
        command = [sys.executable, "-m", _TRIALS_MODULE]
        answer = Path(folder, "problems.json")
        try:
            done = subprocess.run(
                [*command, answer], cwd=folder, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise Unavailable(
                f"The check of Inspect {version('inspect-ai')} did not end in {TIMEOUT_SECONDS} s."
            ) from None
        if not answer.exists():
            last_line = done.stderr.strip().rpartition("\n")[2] or f"its check ended with the status {done.returncode}"
            raise Unsupported.of("episodes", secrets.redact(last_line))
        problems: dict[Feature, str | None] = json.loads(answer.read_text())
        return problems


def _cache_key(installed: str) -> str:
    """Return the key under which passes are kept. A pass holds for one version of Inspect and of our code."""
    sources = [_PACKAGE / "inspect_api/inspect_private.py", _PACKAGE / "cli/inspect_trials.py"]
    return fingerprint([installed, version("vmsweep"), *(path.read_text() for path in sources)])[:16]
