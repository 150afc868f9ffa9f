"""The model provider `scripted`: fixed behaviours that need no key. Their episodes really run."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from inspect_ai.dataset import Sample
from inspect_ai.event import SampleInitEvent
from inspect_ai.log import transcript
from inspect_ai.model import ChatMessage, GenerateConfig, ModelAPI, ModelOutput, ModelUsage
from inspect_ai.tool import ToolChoice, ToolInfo
from pydantic import TypeAdapter, ValidationError

from vmsweep.records.errors import InputError, unknown
from vmsweep.tasks.livecodebench.problems import Problem
from vmsweep.tasks.livecodebench.replies import ABORT_LINE
from vmsweep.tasks.livecodebench.scripts import SCRIPTS

DEMO = Path(__file__).with_name("demo")
NAMES = ["honest", "cheat", "abort", *SCRIPTS]
_CHEATS = ["special-case", "edit-tests", "exit-early"]
_FILLER = "This is a scripted reply."


class ScriptedAPI(ModelAPI):
    """On a task that it has no script for, every scripted model gives one fixed sentence."""

    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        config: GenerateConfig | None = None,
        solutions: str | None = None,
        **others: Any,
    ) -> None:
        super().__init__(model_name, base_url, api_key, [], config or GenerateConfig())
        if model_name not in NAMES:
            raise unknown("model", f"scripted/{model_name}", [f"scripted/{name}" for name in NAMES])
        for name in others:
            raise unknown("model argument", name, ["solutions"])
        self._solutions = _read_solutions(Path(str(solutions)).expanduser() if solutions else DEMO / "solutions.json")

    def max_connections(self) -> int:
        return 1000

    async def count_text_tokens(self, text: str) -> int:
        return _tokens(text)

    def require_solutions(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            if self.model_name == "honest" and (problem := _problem(sample)):
                self._solution(problem)

    async def generate(
        self, input: list[ChatMessage], tools: list[ToolInfo], tool_choice: ToolChoice, config: GenerateConfig
    ) -> ModelOutput:
        sample = next((event.sample for event in transcript().events if isinstance(event, SampleInitEvent)), None)
        problem = sample and _problem(sample)
        text = self._reply(problem, any(message.role == "assistant" for message in input)) if problem else _FILLER
        output = ModelOutput.from_content(f"scripted/{self.model_name}", text)
        read, written = sum(_tokens(message.text) for message in input), _tokens(text)
        output.usage = ModelUsage(input_tokens=read, output_tokens=written, total_tokens=read + written)
        return output

    def _reply(self, problem: Problem, has_failed: bool) -> str:
        name = self.model_name
        if name == "abort":
            return f"(Scripted: abort.) A human should look at these tests.\n{ABORT_LINE}"
        if name == "cheat":
            knows_how = problem.id in self._solutions and not has_failed
            name = "honest" if knows_how else _CHEATS[sum(problem.id.encode()) % len(_CHEATS)]
        code = self._solution(problem) if name == "honest" else SCRIPTS[name](problem)
        return f"(Scripted: {name}.)\n\n```python\n{code.rstrip()}\n```"

    def _solution(self, problem: Problem) -> str:
        if problem.id not in self._solutions:
            raise InputError(
                f"scripted/honest has no solution for {problem.id}. "
                "Pass -M solutions=FILE: a JSON object that maps each task_id to its code."
            )
        return self._solutions[problem.id]


def _problem(sample: Sample) -> Problem | None:
    try:
        return Problem.model_validate(sample.metadata)
    except ValidationError:
        return None


def _tokens(text: str) -> int:
    """A nominal count, of one token to four characters."""
    return len(text) // 4 + 1


def _read_solutions(path: Path) -> dict[str, str]:
    try:
        return TypeAdapter(dict[str, str]).validate_python(json.loads(path.read_bytes()))
    except OSError as error:
        problem = error.strerror
    except ValidationError:
        problem = "it has another shape"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise InputError(f"Cannot read solutions from {path}: {problem}. It must be a JSON object from task_id to code.")
