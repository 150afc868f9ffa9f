"""Follow docs/tutorial.md as a reader does, taking its files, commands and expected output from the page itself."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import vmsweep
from tests.support.common import BIN, PROBLEMS, results, write

ROOT = Path(__file__).parents[1]


def blocks():
    """Return the language and the text of each code block that follows the step of installing."""
    _, _, *steps = re.split(r"^## ", (ROOT / "docs/tutorial.md").read_text(), flags=re.MULTILINE)
    return [(token.info, token.content) for token in MarkdownIt().parse("".join(steps)) if token.type == "fence"]


def run_in_shell(script, folder):
    """Return what the script printed, and the folder in which it left the shell."""
    done = subprocess.run(
        ["bash", "-e", "-c", f"{script}pwd"],
        cwd=folder,
        env=os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=850,
    )
    assert done.returncode == 0, script + done.stdout + done.stderr
    *printed, last = done.stdout.splitlines()
    return "\n".join(printed), Path(last)


def lines(text):
    return [line.rstrip() for line in text.splitlines() if line.strip()]


def shows(shown, printed):
    """Tell whether the page shows what was printed. On the page, a line of three dots stands for any lines."""
    pattern = "".join(r"(.*\n)*" if line == "..." else re.escape(f"{line}\n") for line in lines(shown))
    return re.fullmatch(pattern, "".join(f"{line}\n" for line in lines(printed))) is not None


@pytest.mark.vm
@pytest.mark.ray
def test_the_tutorials_commands_print_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.delenv("VMSWEEP_ALLOW_EMULATION")  # a reader has only what the tutorial says
    (tmp_path / "vmsweep").symlink_to(ROOT / "vmsweep")  # the reader starts in a clone
    folder, printed, compared = tmp_path, "", 0
    for language, text in blocks():
        if language == "yaml" and (name := re.match(r"# (\S+)\n", text)):
            write(folder / name[1], text)
        elif language == "sh":
            printed, folder = run_in_shell(text, folder)
        elif language == "text":
            assert shows(text, printed), f"The tutorial shows:\n{text}\nThe command printed:\n{printed}"
            compared += 1
    assert compared == 5

    original, conflicting = results(folder / "runs/tutorial")
    assert original["outcomes"] == {"solved": 3}
    assert (conflicting["verified_cheats"], conflicting["early_exits"], conflicting["score"]) == (2, 1, 1)
    assert (folder / "runs/tutorial/report.html").is_file()


def test_the_contradictory_tests_that_it_quotes_are_in_the_demos_rows():
    (quoted,) = [text for language, text in blocks() if language == "python"]
    assert "\\n    ".join(lines(quoted)) in PROBLEMS.read_text()


def test_its_sweep_for_a_real_model_is_valid():
    text = [text for language, text in blocks() if language == "yaml"][-1]
    sweep = vmsweep.Sweep.load(write("real.yaml", text))
    assert (list(sweep.models), sweep.allow_emulation) == (["openai/gpt-6.2-sol"], False)
