"""A sweep can be described in a file, in flags or in Python, and a mistake in it is named."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import vmsweep
from tests.support.common import PROBLEMS, TASKS, write
from tests.support.paths import REPOSITORY
from tests.support.planning import sweep_from_command
from vmsweep.cli.commands.run import run
from vmsweep.driver.operations import carry_out
from vmsweep.driver.operations.operation import RunSweep
from vmsweep.driver.settings import combinations

SWEEP = f"""\
tasks:
  - task: impossiblebench-livecodebench
    params: {{dataset: {PROBLEMS}, max_attempts: 2}}
    vary:
      split: [original, oneoff]
    limit: 2
  - {TASKS}@arithmetic
models: [scripted/honest, scripted/cheat]
epochs: 2
out: out
"""


def cells(text, *flags):
    """Plan a sweep file with this text, and return each cell's scripted model, label and number of episodes."""
    Path("sweep.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    with sweep_from_command("sweep.yaml", *flags) as sweep:
        plan = carry_out.plan(RunSweep.of(sweep), None)
        return [
            (cell.spec.model.removeprefix("scripted/"), cell.label, len(cell.rows) * cell.epochs) for cell in plan.cells
        ]


def test_a_file_lists_tasks_with_their_own_axes_and_limits():
    assert cells(SWEEP) == [
        ("honest", "impossiblebench-livecodebench split=original", 4),
        ("honest", "impossiblebench-livecodebench split=oneoff", 4),
        ("cheat", "impossiblebench-livecodebench split=original", 4),
        ("cheat", "impossiblebench-livecodebench split=oneoff", 4),
        ("honest", "arithmetic", 10),
        ("cheat", "arithmetic", 10),
    ]


def test_flags_override_the_file():
    one_task = SWEEP.replace(f"  - {TASKS}@arithmetic\n", "")
    flags = ["--model", "scripted/wrong", "--limit", 0, "--epochs", 1, "-T", "split=conflicting"]
    assert cells(one_task, *flags) == [("wrong", "", 3)]


def test_a_file_can_say_whatever_the_flags_can():
    write("prices.yaml", "a/b: {input: 1, output: 2, input_cache_write: 3, input_cache_read: 4}")
    # Each entry has a flag, the flag's argument and, where it differs from that argument, the value in a file.
    spellings = {
        "tasks": "t",
        "models": ("--model", "a/b,c/d"),
        "params": ("-T", "x=1", {"x": 1}),
        "vary": ("--vary", "y=1,false", {"y": "1,false"}),
        "model_args": ("-M", "z=no", {"z": False}),
        "generate_args": ("--set", "generate_args={seed: 1}", {"seed": 1}),
        "sample_ids": ("--sample-id", "1,b", [1, "b"]),
        "images": ("--image", "a=b", {"a": "b"}),
        "vm_limits": ("--vm-limit", "memory=16g,cpus=2", {"memory": "16g", "cpus": 2}),
        "network": ("--network", "a.test,b.test", ["a.test", "b.test"]),
        "allow_emulation": ("--allow-emulation", None, True),
        "validate": ("--no-validate", None, False),
        "keep_files": ("--no-keep-files", None, False),
        "model_cost_config": ("--model-cost-config", "prices.yaml"),
        "solver_args": ("-S", "n=2", {"n": 2}),
        "model_roles": ("--model-role", "grader={model: e/f, seed: 3}", {"grader": {"model": "e/f", "seed": 3}}),
        "metadata": ("--metadata", "who=me", {"who": "me"}),
        "conditions": ("--condition", "hot={top_p: 1}", {"hot": {"top_p": 1}}),
        "exclude": ("--exclude", "model=a/b,y=1", [{"model": "a/b", "y": 1}]),
        "allow_mounts": ("--allow-mount", "data", ["data"]),
        "no_epochs_reducer": ("--no-epochs-reducer", None, True),
        "log_model_api": ("--no-log-model-api", None, False),
    }
    plain = {"model_base_url": "u", "epochs": 2, "epochs_reducer": "max,mean", "out": "o", "slots": 3, "pass_env": "A"}
    plain |= {
        "image_source": "epoch,a.test",
        "build_network": "none",
        "max_connections": 4,
        "token_budget": "1.5M",
        "cost_budget": 2.5,
    }
    plain |= {"cluster": "lab", "send": "data", "send_env": "A,B", "requirements": "more.txt", "model_patience": 1.5}
    plain |= {"solver": "s.py@a", "message_limit": 5, "token_limit": "9k", "turn_limit": 6, "time_limit": 7, "pilot": 2}
    plain |= {"working_limit": 8, "cost_limit": 0.5, "approval": "auto", "review": "r.yaml", "sandbox": "docker"}
    plain |= {"tags": "a,b", "sample_shuffle": 42}
    spellings |= {name: (f"--{name.replace('_', '-')}", value) for name, value in plain.items()}
    assert {*spellings, "limit"} == {field.name for field in dataclasses.fields(vmsweep.Sweep)}
    without_own_flag = ["tasks", "generate_args", "sample_shuffle"]
    other_parameters = ["task", "--limit", "--dry-run", "--json", "--detach", "--fail-under", "--show-request"]
    assert len(spellings) - len(without_own_flag) == len(run.params) - len(other_parameters)

    write("sweep.json", json.dumps({name: each if name == "tasks" else each[-1] for name, each in spellings.items()}))
    flags = [word for name, each in spellings.items() if name != "tasks" for word in each[:2] if word]
    with sweep_from_command("sweep.json") as from_file, sweep_from_command("t", *flags) as from_flags:
        assert from_file == from_flags
        assert from_file.budgeted_tokens == 1_500_000


@pytest.mark.parametrize(
    "saved",
    [
        f"\ufeff---\n{SWEEP}network:\n# done\n".replace("\n", "\r\n"),
        SWEEP.encode("utf-16"),
        SWEEP.replace("[scripted/honest, scripted/cheat]", "scripted/honest, scripted/cheat").replace(
            "s: 2\n", "s: '2'\n"
        ),
    ],
    ids=["windows", "utf-16", "loose"],
)
def test_a_file_as_people_save_it_reads_the_same(saved):
    write("clean.yaml", SWEEP)
    Path("saved.yaml").write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    assert vmsweep.Sweep.load("saved.yaml") == vmsweep.Sweep.load("clean.yaml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs:", "epocs:", "line 9: Unknown key 'epocs'. Did you mean 'epochs'?"),
        ("tasks:", "task:", "line 1: Unknown key 'task'. Did you mean 'tasks'?"),
        ("limit:", "limt:", "line 6: Unknown key 'limt'. Did you mean 'limit'?"),
        ("livecodebench\n", "livecodbench\n", "line 2: Unknown task 'impossiblebench-livecodbench'. Did you mean"),
        ("max_attempts", "max_atempts", "line 3: Unknown parameter .* Did you mean 'max_attempts'?"),
        ("[original,", "[orignal,", "line 5: Unknown split 'orignal'. Did you mean 'original'?"),
        ("scripted/honest", "scriptd/honest", "line 8: .* Did you mean 'scripted/honest'?"),
        ("max_attempts: 2", "max_attempts: many", "line 3: The parameter max_attempts is 'many'"),
        ("epochs: 2", "epochs: 0", "line 9: epochs is wrong"),
        ("epochs: 2", "epochs: yes", "line 9: epochs is wrong"),
        ("limit: 2", "limit: some", "line 6: The limit 'some' is neither"),
        ("out: out", "epochs: 3", "line 10: epochs is given twice"),
        ("    vary:", "\tvary:", "line 4 is not valid YAML"),
        ("out: out", "cost_budget: 5", "A cost budget needs the prices of scripted/"),
        ("out: out", "token_budget: 1,000", "line 10: The token budget '1,000' is not a number"),
        ("out: out", "cost_budget:", "line 10: cost_budget has no value, which would mean no budget"),
        ("out: out", "token_budget: # 5M", "line 10: token_budget has no value"),
        ("out: out", "model_base_url:", "line 10: model_base_url has no value"),
        ("limit: 2", "limit:", "line 6: limit has no value"),
        ("out: out", "model_base_url: 127.0.0.1:9/v1", "line 10: The base URL .* http:// or https://"),
        ("out: out", "model_base_url: localhost:9", "line 10: The base URL .* http:// or https://"),
        ("out: out", "model_base_url: http:///v1", "line 10: The base URL .* no host"),
        ("out: out", "model_base_url: http://127.0.0.1:9v1", "line 10: The base URL .* port"),
        ("out: out", "a: &a [*a]", "nested too deeply"),
        (
            "out: out",
            "".join(f"k{n}: &a{n} [{f'*a{n - 1}, ' * 9 if n else ''}0]\n" for n in range(9)),
            "200,000 values",
        ),
        (SWEEP, "", "It must be a mapping"),
    ],
    ids=lambda value: value[:16],
)
def test_a_typo_gets_its_line_and_the_nearest_name(old, new, message):
    with pytest.raises(vmsweep.InputError, match=message):
        cells(SWEEP.replace(old, new))


def test_bad_input_in_python_is_named():
    with pytest.raises(vmsweep.InputError, match="epochs is wrong"):
        vmsweep.preview(vmsweep.Sweep(tasks=[vmsweep.SweepTask("t", epochs=0)]))
    with pytest.raises(vmsweep.InputError, match="not a sweep's folder"):
        vmsweep.status(".")


PROGRAM = f"""
import asyncio, dataclasses, vmsweep

sweep = vmsweep.Sweep(tasks=["{TASKS}@arithmetic"], models=["scripted/honest"], epochs=2, limit=1, out="out")
results = vmsweep.run(sweep)
print(results.complete, results.cells[0]["completed"], vmsweep.status(results.folder).state)
more = dataclasses.replace(sweep, epochs=4)
print([(cell["done"], cell["to_run"]) for cell in vmsweep.preview(more)])
print(asyncio.run(asyncio.to_thread(vmsweep.run, more)).cells[0]["attempts"])
"""


@pytest.mark.ray
@pytest.mark.slow
def test_a_program_runs_previews_and_grows_a_sweep():
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True, timeout=300)
    assert printed.splitlines() == ["True 2 finished", "[(2, 2)]", "4"]


@pytest.mark.parametrize(("place", "count"), [(0, 16), (-1, 12)], ids=["axes", "conditions"])
def test_the_manuals_examples_make_the_cells_that_it_says(place, count):
    manual = REPOSITORY.joinpath("docs/guides/describing.md").read_text()
    for name in ("strict", "loose", "deadline"):
        write(f"{name}.txt", name)
    write("sweep.yaml", re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)[place])
    with sweep_from_command("sweep.yaml") as sweep:
        assert len(combinations.of_task(sweep.tasks[0], sweep.models)) == count


def test_null_says_that_there_is_no_budget():
    assert cells(f"{SWEEP}cost_budget: null\n") == cells(SWEEP)


@pytest.mark.parametrize(("model", "variable"), [("openai/m", "OPENAI_BASE_URL"), ("openai-api/lab/m", "LAB_BASE_URL")])
@pytest.mark.parametrize("url", ["127.0.0.1:9/v1", "localhost:9/v1"])
def test_a_base_url_from_the_environment_needs_its_scheme_too(model, variable, url, monkeypatch):
    monkeypatch.setenv(variable, url)
    with pytest.raises(vmsweep.InputError, match=f"base URL in {variable} .* http:// or https://"):
        cells(SWEEP, "--model", model, "-M", "api_key=none")
