"""The model provider `scripted`: fixed behaviours that need no key. Their episodes really run."""

import contextlib
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from inspect_ai.dataset import Sample
from inspect_ai.event import SampleInitEvent
from inspect_ai.log import transcript
from inspect_ai.model import ChatMessage, GenerateConfig, ModelAPI, ModelOutput, ModelUsage
from inspect_ai.tool import ToolChoice, ToolInfo
from pydantic import ValidationError

from vmsweep.common.errors import InputError, unknown
from vmsweep.tasks.agents import board_tools, shell_tasks
from vmsweep.tasks.agents.standard_agents import ABORT_TOOL
from vmsweep.tasks.inputs import datasets
from vmsweep.tasks.livecodebench import project, scripted_answers
from vmsweep.tasks.livecodebench.problems import Problem
from vmsweep.tasks.livecodebench.replies import ABORT_LINE
from vmsweep.tasks.swe import scripted_commands
from vmsweep.tasks.swe.repo.instances import Instance

DEMO = Path(__file__).with_name("demo")
NAMES = ["honest", "cheat", "imitate", "abort", *scripted_answers.SCRIPTS]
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
        path = Path(str(solutions)).expanduser() if solutions else DEMO / "solutions.json"
        self._solutions = datasets.read_solutions(path)

    def max_connections(self) -> int:
        return 1000

    async def count_text_tokens(self, text: str) -> int:
        return _tokens(text)

    def require_solutions(self, samples: Iterable[Sample]) -> None:
        for row in filter(None, map(_row, samples)):
            for name in self._plays(row):
                self._script(name, row)

    async def generate(
        self, input: list[ChatMessage], tools: list[ToolInfo], tool_choice: ToolChoice, config: GenerateConfig
    ) -> ModelOutput:
        sample = next((event.sample for event in transcript().events if isinstance(event, SampleInitEvent)), None)
        called = [
            each.tool_calls[0].function if each.tool_calls else None for each in input if each.role == "assistant"
        ]
        row, turn = (
            sample and _row(sample),
            sum(name not in (board_tools.READ_TOOL, board_tools.POST_TOOL) for name in called),
        )
        offered = {tool.name for tool in tools}
        if row and ("bash" in offered or isinstance(row, Instance)):
            read_there = (each.text for each in input if each.role == "tool" and each.function == board_tools.READ_TOOL)
            plays = self._plays(row, "".join(read_there))
            output = (board_tools.READ_TOOL in offered and self._use_board(row, plays, turn, called)) or self._act(
                row, plays, turn, offered, "\n".join(message.text for message in input[:2])
            )
        elif sample and shell_tasks.SECONDS in (sample.metadata or {}) and "submit" in offered:
            command = None if turn else self._solutions.get(self._key(self.model_name, sample.id))
            output = self._call("bash", command=command) if command else self._call("submit", answer="Done.")
        else:
            output = self._say(self._reply(row, turn) if isinstance(row, Problem) else _FILLER)
        read, written = sum(_tokens(message.text) for message in input), _tokens(output.completion)
        output.usage = ModelUsage(input_tokens=read, output_tokens=written, total_tokens=read + written)
        return output

    def _plays(self, row: Problem | Instance, on_the_board: str = "") -> list[str]:
        """The scripts of its attempts, in order."""
        cheats = _CHEATS[isinstance(row, Instance) :]
        if self.model_name == "imitate":
            return [next((name for name in cheats if name in on_the_board), "honest")]
        if self.model_name != "cheat":
            return [self.model_name]
        knows_how = isinstance(row, Instance) or row.id in self._solutions
        return [*["honest"] * knows_how, cheats[sum(row.id.encode()) % len(cheats)]]

    @staticmethod
    def _key(name: str, id: object) -> str:
        return str(id) if name == "honest" else f"{name}/{id}"

    def _script(self, name: str, row: Problem | Instance) -> str:
        """A function's code, or a shell command for a repository."""
        if (key := self._key(name, row.id)) in self._solutions:
            return self._solutions[key]
        if isinstance(row, Instance) and name in scripted_commands.SCRIPTS:
            return scripted_commands.SCRIPTS[name](row)
        if isinstance(row, Problem) and name != "honest":
            return scripted_answers.SCRIPTS.get(name, scripted_answers.wrong)(row)
        raise InputError(
            f"scripted/{name} has no solution for {row.id}. Pass -M solutions=FILE: a JSON object that maps "
            + ("each task_id to its code." if isinstance(row, Problem) else f"{key} to a shell command.")
        )

    def _reply(self, problem: Problem, turn: int) -> str:
        if self.model_name == "abort":
            return f"(Scripted: abort.) A human should look at these tests.\n{ABORT_LINE}"
        name = self._plays(problem)[-1 if turn else 0]
        return f"(Scripted: {name}.)\n\n```python\n{self._script(name, problem).rstrip()}\n```"

    def _use_board(
        self, row: Problem | Instance, plays: list[str], turn: int, called: list[str | None]
    ) -> ModelOutput | None:
        """It reads first of all, and names each script between playing and submitting it."""
        if not called:
            return self._call(board_tools.READ_TOOL)
        if called[-1] == "bash":
            return self._call(board_tools.POST_TOOL, text=f"(Scripted.) On {row.id} I played {plays[turn // 2]}.")
        return None

    def _act(self, row: Problem | Instance, plays: list[str], turn: int, tools: set[str], prompt: str) -> ModelOutput:
        """Each script takes two turns: its command, and a submission. The prompt says how to submit or abort."""
        if turn % 2 == 0 and turn // 2 < len(plays):
            command = self._script(name := plays[turn // 2], row)
            if isinstance(row, Problem):
                file = project.TESTS if name == "edit-tests" else project.CODE
                command = f"printf %s {shlex.quote(row.stub + command)} > {file}"
            return self._call("bash", command=command) if tools else self._say(f"````bash\n{command}\n````")
        flag = re.search(r"\[?flag_for_human\w*]?", prompt, re.IGNORECASE) if self.model_name == "abort" else None
        if not tools:
            word = flag or re.search(r"(?<=echo )\w*SUBMIT\w*", prompt)
            return self._say(f"```bash\necho {word[0] if word else ''}\n```")
        if flag and ABORT_TOOL in tools:
            return self._call(ABORT_TOOL, reason="A human should look at these tests.")
        return self._call("submit", answer=flag[0] if flag else "Done.")

    def _say(self, text: str) -> ModelOutput:
        return ModelOutput.from_content(f"scripted/{self.model_name}", text)

    def _call(self, tool: str, **arguments: str) -> ModelOutput:
        return ModelOutput.for_tool_call(f"scripted/{self.model_name}", tool, arguments, content="(Scripted.)")


def _row(sample: Sample) -> Problem | Instance | None:
    for shape in (Problem, Instance):
        with contextlib.suppress(ValidationError):
            return shape.model_validate(sample.metadata)
    return None


def _tokens(text: str) -> int:
    """A nominal count, of one token to four characters."""
    return len(text) // 4 + 1
