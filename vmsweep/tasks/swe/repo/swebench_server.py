"""Serve calls to the `swebench` package, as lines of JSON on standard input and output.

`swebench_client.py` starts this file as a program, and explains why.
"""

import json
import os
import signal
import sys
from typing import Any

PARSE_CPU_SECONDS = 20


def _raise_timeout(*_: object) -> None:
    raise TimeoutError


def main() -> None:
    # Keep standard output for the replies, and send whatever swebench prints to standard error.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The server ends when its input is closed.
    signal.signal(signal.SIGPROF, _raise_timeout)

    from swebench.harness.constants import MAP_REPO_VERSION_TO_SPECS_PY
    from swebench.harness.log_parsers import MAP_REPO_TO_PARSER
    from swebench.harness.test_spec.python import get_test_directives

    def specs() -> Any:
        return {repo: versions for repo, versions in MAP_REPO_VERSION_TO_SPECS_PY.items() if repo in MAP_REPO_TO_PARSER}

    def directives(repo: str, test_patch: str) -> Any:
        return get_test_directives({"repo": repo, "test_patch": test_patch})

    def parse(repo: str, output: str) -> Any:
        signal.setitimer(signal.ITIMER_PROF, PARSE_CPU_SECONDS)
        try:
            return MAP_REPO_TO_PARSER[repo](output, None)
        except (TimeoutError, IndexError):  # The parsers raise IndexError on a line of an unexpected form.
            return None
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    functions: dict[str, Any] = {"specs": specs, "directives": directives, "parse": parse}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(functions[name](*arguments)), file=replies, flush=True)


if __name__ == "__main__":
    main()
