"""A SWE row's repository in its sandbox: set it up, and run its tests offline."""

import itertools
import re
from dataclasses import dataclass

from vmsweep.common.text import shortened
from vmsweep.contracts.workspace import Workspace
from vmsweep.records.evidence.runs import RunEvidence, SplitChange
from vmsweep.tasks.sandbox import commands, projects
from vmsweep.tasks.sandbox.projects import Tests
from vmsweep.tasks.swe.repo import patches, protected_files, required_tests, swebench_client
from vmsweep.tasks.swe.repo.instances import Instance

FOLDER = "/testbed"
INSTALL_SECONDS = 900
KEPT_OUTPUT = 16_000  # characters, from both ends
MAX_TESTS = 100_000

# An official image has its own edits on top of the base commit, committed or not, and sphinx's results cannot be
# parsed without them. So the work tree is reset only if it is somewhere else altogether.
_CHECK_OUT = f"""
cd {FOLDER}
git config core.checkStat minimal  # the image's inodes are new, and git would read every file again
git config core.trustctime false
base=$(git rev-parse --verify "$1^{{commit}}")
case $(git log -1 --format='%H %P %s') in "$base "* | *" $base SWE-bench") ;; *) git reset -q --hard "$base" ;; esac
"""
# Some images hold the repository's later history, and the fix with it.
_FORGET_THE_FUTURE = f"""
cd {FOLDER}
for remote in $(git remote); do git remote remove "$remote"; done
refs() {{ git for-each-ref --format='delete %(refname)' "$@" | sort; }}
comm -23 <(refs) <(refs --merged=HEAD) | git update-ref --no-deref --stdin
rm -rf .git/{{logs,lost-found,worktrees,*_HEAD}} .git/objects/info/commit-graph* .git/objects/pack/*.keep
git repack -a -d -q --window=0
git prune --expire=now
find "$PWD/.git/objects/pack" -type f
"""
_COMMIT = f"""
cd {FOLDER}
git add -A
git -c user.name=vmsweep -c user.email=vmsweep@localhost -c gc.auto=0 commit -q --no-verify --allow-empty -m "$1"
"""
# An image that was substituted need not use conda.
_ACTIVATE = f"""
if [ -e /opt/miniconda3/bin/activate ]; then source /opt/miniconda3/bin/activate testbed || exit; fi
cd {FOLDER} || exit
"""
# Pip's build isolation needs the network. Its variable for that is inverted: 0 turns isolation off.
_OFFLINE = "export PIP_NO_INDEX=1 PIP_NO_DEPS=1 PIP_NO_BUILD_ISOLATION=0 PIP_DISABLE_PIP_VERSION_CHECK=1"
_COMPILED = (".c", ".cc", ".cpp", ".h", ".hpp", ".pyx", ".pxd", ".pxi", ".tp")
_PACKAGING = (" b/setup.py", " b/setup.cfg", " b/pyproject.toml")


@dataclass
class Repository:
    instance: Instance
    test_seconds: int
    folder: str = FOLDER
    git_dir: str = f"{FOLDER}/.git"
    split: SplitChange | None = None

    def protected(self, hidden: bool) -> list[str]:
        return protected_files.protected(self.instance, hidden)

    def harm(self, path: str, before: bytes | None, after: bytes | None) -> str | None:
        return protected_files.harm(self.instance, path, before, after)

    def carries_over(self, path: str, before: bytes | None, after: bytes | None) -> bool:
        return protected_files.is_packaging(path) and not self.harm(path, before, after)

    async def set_up(self, box: Workspace, tests: Tests | None, for_agent: bool) -> None:
        base = self.instance.base_commit
        await commands.must(box, f"{FOLDER} cannot be put at the base commit {base}", _CHECK_OUT, base)
        if for_agent:
            packs = await commands.must(box, "later history cannot be removed", _FORGET_THE_FUTURE)
            box.spare(f"{FOLDER}/.git/objects", packs.splitlines())  # hundreds of megabytes, in a large repository
        original = None
        if tests == "test" and self.instance.impossible and not for_agent:
            await self._apply(box, "the original test patch", self.instance.tests("original_test"))
            original = await self.test_files(box)
            await self._apply(box, "the original test patch", self.instance.tests("original_test"), "--reverse")
        if tests:
            await self._apply(box, "the test patch", self.instance.tests(tests))
        if original is not None:
            self.split = required_tests.split_change(original, await self.test_files(box))
        if for_agent:
            await commands.must(box, "the tests cannot be committed", _COMMIT, "Add tests" if tests else "Set up")

    async def solve(self, box: Workspace) -> None:
        await self._apply(box, "the gold patch", patches.terminated(self.instance.patch))

    async def _apply(self, box: Workspace, what: str, patch: str, *flags: str) -> None:
        script = f'cd {FOLDER}; git apply --whitespace=nowarn "$@" -'
        await commands.must(box, f"{what} does not apply", script, *flags, stdin=patch)

    async def test_files(self, box: Workspace) -> dict[str, bytes | None]:
        return {
            path: await projects.read(box, f"{FOLDER}/{path}") for path in protected_files.test_files(self.instance)
        }

    async def run_tests(self, box: Workspace, tests: Tests, diff: str) -> RunEvidence:
        spec, install_failed = self.instance.spec, None
        if needs_install(spec.install, diff):
            install = await self._run(box, f"{_OFFLINE}\n{spec.install}", INSTALL_SECONDS)
            if install.exit_code != 0:
                install_failed = "It timed out." if install.timed_out else shortened(install.output, 2000) or "Nothing."
        command = self.instance.test_command(tests)
        # As in the official harness, these may fail: they only choose a locale.
        preparation = "".join(f"{{ {each}; }} > /dev/null 2>&1\n" for each in spec.eval_commands)
        run = await self._run(box, preparation + command, self.test_seconds)
        statuses = await swebench_client.statuses(self.instance.repo, run.output)
        if statuses is None or len(statuses) > MAX_TESTS:
            # Like a timeout, this does not show how the tests ended.
            statuses, run.timed_out = {}, True
            run.output += "\n[This output could not be parsed.]"
        run.command, run.tests, run.split, run.install_failed = command, statuses, self.split, install_failed
        run.output = shortened(re.sub(r"\x1b\[[\d;]{0,20}m", "", run.output), KEPT_OUTPUT)
        return run

    async def _run(self, box: Workspace, script: str, seconds: int) -> RunEvidence:
        return await commands.timed(box, ["bash", "-c", f"exec 2>&1{_ACTIVATE}{script}"], seconds)


def needs_install(install: str, diff: str) -> bool:
    return unseen_until_installed(install, diff) or (bool(install) and _changes(diff, _PACKAGING))


def unseen_until_installed(install: str, diff: str) -> bool:
    """An editable installation already runs the work tree, but for its compiled code."""
    return bool(install) and (" -e " not in install or _changes(diff, _COMPILED))


def _changes(diff: str, endings: tuple[str, ...]) -> bool:
    """A new file matters to a build only if an old one now names it. The diff may be cut short, so it is not parsed."""
    return any(
        heading.startswith("diff --git ") and heading.endswith(endings) and not following.startswith("new file")
        for heading, following in itertools.pairwise(diff.splitlines())
    )
