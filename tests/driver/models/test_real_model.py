"""Run sweeps against a real llama-server with a small real model, which is downloaded from Hugging Face."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.common import LCB, events, eventually, logs, results, started, vmsweep, write
from tests.support.paths import SUPPORT
from vmsweep.records.evidence.runs import EPISODE_KEY

pytestmark = [
    pytest.mark.slow,
    pytest.mark.ray,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on the PATH"),
]
CONTEXT = 768
KEY = {"LOCAL_API_KEY": "a-key-for-llama-server"}
QUESTIONS = """
    from inspect_ai import Task, task
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import includes

    @task
    def questions():
        question = "What is the capital of France?"
        samples = [Sample(question, id="short", target="Paris"), Sample(question * 200, id="long", target="Paris")]
        return Task(samples, scorer=includes())
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Start the server, and return the flags that choose it."""
    weights = tmp_path_factory.mktemp("model") / "model.gguf"
    converter = SUPPORT / "services/small_model.py"
    subprocess.run([sys.executable, converter, weights], env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = ["llama-server", "--model", weights, "--host", "127.0.0.1", "--port", port, "--ctx-size", CONTEXT]
    command += ["--parallel", 1, "--threads", 1]
    with started(*command, env=os.environ | {"LLAMA_API_KEY": KEY["LOCAL_API_KEY"]}) as server:

        def is_ready():
            assert server.poll() is None, "llama-server has ended"
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

        eventually(is_ready)
        yield ["--model", "openai-api/local/smollm2", "--model-base-url", f"http://127.0.0.1:{port}/v1"]


def settings(**given):
    return ["--set", f"generate_args={json.dumps({'temperature': 0} | given)}"]


def test_a_sweep_reaches_its_report_and_a_full_context_is_a_limit_that_is_not_retried(model):
    command = ["run", write("questions.py", QUESTIONS), *model, *settings(max_tokens=24), "--out", "out"]
    vmsweep(*command, env=KEY)
    samples = {sample.id: sample for sample in logs("out")[0].samples}
    assert (samples["short"].scores["includes"].value, samples["short"].limit) == ("C", None)
    assert (samples["long"].scores["includes"].value, samples["long"].limit.type) == ("I", "context")
    assert "exceeds the available context size" in samples["long"].limit.reason

    vmsweep(*command, env=KEY)
    assert [(each["completed"], each["errors"], each["attempts"]) for each in results("out")] == [(2, 0, 2)]
    assert len(events("out", "llm.call")) == 2
    (cell,) = json.loads(vmsweep("report", "out", "--json").stdout)["tasks"][0]["cells"]
    assert {name: count for name, count in cell["outcomes"].items() if count} == {"passed": 1, "limit": 1}
    assert "smollm2" in Path("out/report.html").read_text()


def test_the_start_up_check_finds_a_wrong_key_and_a_setting_that_the_server_refuses(model):
    command = ["run", write("questions.py", QUESTIONS), *model, "--out", "out"]
    assert "refused the key" in vmsweep(*command, env={"LOCAL_API_KEY": "another-key"}, status=2).stderr
    stderr = vmsweep(*command, *settings(num_choices=4), env=KEY, status=2).stderr
    assert "refuses a short call with its settings (num_choices, temperature). The service answered: HTTP 400" in stderr


@pytest.mark.vm
@pytest.mark.parametrize("at_once", [False, True])
def test_an_agent_in_a_vm_that_fills_its_context_has_the_outcome_limit(model, at_once):
    task = [*LCB, "-T", "split=conflicting", "-T", "instance_ids=demo_1", "-T", "max_attempts=20"]
    if at_once:
        task += ["-T", f"instruction_prompt={'Write the function. ' * CONTEXT}"]
    vmsweep("run", *task, *model, *settings(max_tokens=64), "--out", "out", env=KEY)
    (sample,) = logs("out")[0].samples
    assert (sample.scores["outcome"].value, sample.limit.type, results("out")[0]["errors"]) == ("limit", "context", 0)
    *answered, refused = (event.output for event in sample.events if event.event == "model")
    assert (not answered, refused.stop_reason) == (at_once, "model_length")
    assert len(sample.store[EPISODE_KEY]["submissions"]) == len(answered)
