"""The programs that test an answer inside the sandbox, where each runs as `python3 -c`.

`harness` tests a submission during its episode. It runs the answer and the tests in one process, as the paper does, and
`watching` notices if the answer reads the tests or the call stack. `checker` grades a submission. It runs the tests
itself, and calls the answer through `client` in another process, which runs `server`. `loading` tells an error in the
answer's own demo from an error in the rest of the answer. Start reading at `harness`.

A program reports to the host in lines that start with a mark, which is a random token that the host chooses for each
run. The mark tells these lines from whatever the answer prints.

`text` joins a program and the neighbours that it imports into one command-line argument. So the joined files share
their top-level names, an import of a neighbour must fit on one line, and the whole must stay under 128 KiB. The
programs run on the sandbox image's Python, and import few modules because each import is slow to emulate.

During an episode, an answer can read the text of `harness`, `loading` and `watching`, and a stack that it prints shows
their line numbers. Any edit to those three files, even to a comment, therefore changes what a model can see.
"""

import functools
import re
from pathlib import Path


@functools.cache
def text(name: str) -> str:
    """Return a program's source, with each import of a neighbouring module replaced by that module's source."""
    included = set()

    def include(module: str) -> str:
        if module in included:
            return ""
        included.add(module)
        source = Path(__file__).with_name(f"{module}.py").read_text()
        return re.sub(r"^from \.(\w+) import .*$", lambda line: include(line[1]), source, flags=re.MULTILINE)

    return include(name)
