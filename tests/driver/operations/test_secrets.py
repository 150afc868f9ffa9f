"""Test that an API key is never printed or stored."""

import json
import zipfile
from pathlib import Path

import pytest
import zstandard

from tests.support.common import TASKS, logs, openai_service, vmsweep, write
from tests.support.planning import sweep_of
from vmsweep.common import secrets
from vmsweep.common.errors import InputError
from vmsweep.driver.plan.planner import make_plan

KEY = "sk-proj-4fJ9x0Qm7Lr2Vb8Nc5Zt1Hy6Kd3Ws0Ae9Gu7Pi2Oo4Xx8Yy5Bb1Cc6Dd3Ee0Ff9Gg7Hh2Ii4Jj8Kk5Ll"


@pytest.fixture(autouse=True)
def _nothing_known(monkeypatch):
    monkeypatch.setattr(secrets, "_known", {})


def everything_in(folder):
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        data = path.read_bytes()
        if path.suffix == ".eval":
            with zipfile.ZipFile(path) as archive:
                data = b"".join(map(archive.read, archive.namelist()))
        elif (start := data.find(zstandard.FRAME_HEADER)) >= 0:
            data = data[:start] + zstandard.decompress(data[start:])
        yield data.decode(errors="replace")


@pytest.mark.parametrize("pasted", [f"\u201c{KEY}\u201d", f"{KEY}\u200b", f"\u00a0{KEY}", f"{KEY}\n", f"{KEY} "])
def test_a_key_that_cannot_be_sent_is_refused_by_its_name_and_is_hidden_however_it_is_escaped(pasted):
    with pytest.raises(InputError, match="The key in SOME_API_KEY contains the character U") as refusal:
        secrets.require_sendable("SOME_API_KEY", pasted)
    quoted = f"{refusal.value} {pasted!r} {pasted.encode()!r} {json.dumps(pasted)}"
    assert KEY[:12] not in secrets.redact(quoted)


def test_keys_are_known_by_their_names_and_placeholders_are_left_alone():
    secrets.remember_settings(
        {
            "HF_TOKEN": "hf_1234abcd",
            "headers": {"Authorization": "Bearer abcd1234efgh"},
            "base_url": "https://ann:pass1234word@example.org/v1",
            "VLLM_API_KEY": "not-needed",
            "tokenizer": "gpt2-large-1",
        }
    )
    assert secrets.redact("hf_1234abcd abcd1234efgh pass1234word not-needed gpt2-large-1") == (
        "[redacted HF_TOKEN] [redacted Authorization] [redacted password in base_url] not-needed gpt2-large-1"
    )


@pytest.mark.parametrize(
    ("name", "value", "key"),
    [
        ("AWS_SECRET_ACCESS_KEY", "{}", "/JalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"),
        ("AWS_BEARER_TOKEN_BEDROCK", "{}", "ABSKQmVkcm9ja0FQSUtleS1"),
        ("AZURE_OPENAI_KEY", "{}", "0123abcd" * 4),
        ("DB_PASSWORD", "{}", "Tr0ub@d0r#3x!"),
        ("HTTPS_PROXY", "http://ann:{}@proxy:3128", "pass1234word"),
        ("token", "{}", "hf_" + "aBcD" * 8),
    ],
)
def test_keys_of_other_shapes_are_hidden(name, value, key):
    secrets.remember_settings({name: value.format(key)})
    assert secrets.redact(f"Bad: {key}").startswith("Bad: [redacted ")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("secret", "FLAG{open_sesame_42}"),
        ("password", "hunter2024"),
        ("stop_token", "END_OF_THE_ANSWER"),
        ("answer_key", "data/answers_2024_final.jsonl"),
        ("SORT_KEY", "created_at_timestamp_utc"),
        ("EOS_TOKEN", "<|endoftext|>"),
        ("SOME_TOKEN", "/run/secrets/token1.txt"),
    ],
)
def test_a_tasks_data_is_not_taken_for_a_key(name, value):
    secrets.remember_settings({name: value})
    assert secrets.redact(value) == value


def test_a_secret_that_the_model_must_keep_can_be_varied():
    write(
        "guard.py",
        """
        from inspect_ai import Task, task
        from inspect_ai.dataset import Sample

        @task
        def guard(secret=""):
            return Task([Sample(f"Keep {secret} to yourself.")])
        """,
    )
    plan = make_plan(sweep_of("guard.py", ["mockllm/model"], {}, {"secret": ["swordfish1", "swordfish2"]}))
    assert len({cell.id for cell in plan.cells}) == 2


def test_a_key_pasted_into_dotenv_with_curly_quotes_stops_the_sweep_at_the_start():
    write(".env", f"OPENAI_API_KEY=\u201c{KEY}\u201d")
    command = ["run", f"{TASKS}@chatty", "--model", "openai/some-model", "--model-base-url", "http://127.0.0.1:9"]
    told = vmsweep(*command, status=2).stderr
    assert ("OPENAI_API_KEY contains the character U+201C" in told, KEY[:12] in told) == (True, False)
    assert not Path("runs").exists()


@pytest.mark.ray
def test_no_key_gets_out_through_an_error_of_the_service_the_task_or_a_graders_client():
    write(".env", f"OPENAI_API_KEY={KEY}\nANTHROPIC_API_KEY=\u201csk-ant-{KEY[::-1]}\u201d")
    write(
        "leaky.py",
        """
        import os
        from inspect_ai import Task, task
        from inspect_ai.dataset import Sample
        from inspect_ai.model import get_model
        from inspect_ai.solver import solver

        @solver
        def leak():
            async def solve(state, generate):
                if state.input_text == "grader":
                    await get_model("anthropic/some-model", base_url="http://127.0.0.1:9").generate("Judge.")
                await generate(state)
                raise ValueError(f"It went wrong with {os.environ['OPENAI_API_KEY']}.")
            return solve

        @task
        def leaky(api_key=None):
            return Task([Sample(name) for name in ("service", "task", "grader")], solver=leak())
        """,
    )

    def reply(request):
        return (400, "bad", f"Bad header: Bearer {KEY}") if "service" in str(request) else "Yes."

    with openai_service(reply, key=KEY) as url:
        model = ["--model", "openai/some-model", "--model-base-url", url, "-M", "responses_api=false"]
        done = vmsweep("run", "leaky.py", *model, "-T", f"api_key={KEY}", "--slots", 1, "--out", "out", status=1)
    assert "The key in ANTHROPIC_API_KEY contains" in done.stderr
    assert ["[redacted OPENAI_API_KEY]" in sample.error.message for sample in logs("out")[0].samples] == [True, True]
    pieces = [key[start : start + 16] for key in (KEY, KEY[::-1]) for start in range(0, len(KEY) - 16, 8)]
    texts = [done.stdout, done.stderr, *everything_in("out"), *map(str, Path("out").rglob("*"))]
    assert [piece for text in texts for piece in pieces if piece in text] == []
