"""Answer questions about `swebench`, as lines of JSON on standard input and output. This runs as a program."""

import json
import os
import signal
import sys
from typing import Any

PARSE_SECONDS = 20  # of processor time


def _give_up(*_: object) -> None:
    raise TimeoutError


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends when its input does
    signal.signal(signal.SIGPROF, _give_up)

    from swebench.harness.constants import MAP_REPO_VERSION_TO_SPECS_PY
    from swebench.harness.log_parsers import MAP_REPO_TO_PARSER
    from swebench.harness.test_spec.python import get_test_directives

    def specs() -> Any:
        return {repo: versions for repo, versions in MAP_REPO_VERSION_TO_SPECS_PY.items() if repo in MAP_REPO_TO_PARSER}

    def directives(repo: str, test_patch: str) -> Any:
        return get_test_directives({"repo": repo, "test_patch": test_patch})

    def parse(repo: str, output: str) -> Any:
        signal.setitimer(signal.ITIMER_PROF, PARSE_SECONDS)
        try:
            return MAP_REPO_TO_PARSER[repo](output, None)
        except (TimeoutError, IndexError):  # they index into lines of a form that they assume
            return None
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    questions: dict[str, Any] = {"specs": specs, "directives": directives, "parse": parse}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(questions[name](*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
