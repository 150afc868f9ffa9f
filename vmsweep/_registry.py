"""Inspect's entry point: importing this registers the sandbox provider, the model provider, tasks and judge."""

from inspect_ai.model import ModelAPI, modelapi

from vmsweep.tasks.harbor.task import harbor
from vmsweep.tasks.judge import judge
from vmsweep.tasks.livecodebench.task import impossiblebench_livecodebench
from vmsweep.tasks.scripted_models import ScriptedAPI
from vmsweep.tasks.suite.task import suite
from vmsweep.tasks.swe.impossible_task import impossiblebench_swebench
from vmsweep.tasks.swe.plain_task import swebench
from vmsweep.workers.sandbox.provider import VmSandbox

__all__ = [
    "VmSandbox",
    "harbor",
    "impossiblebench_livecodebench",
    "impossiblebench_swebench",
    "judge",
    "scripted",
    "suite",
    "swebench",
]


@modelapi(name="scripted")
def scripted() -> type[ModelAPI]:
    return ScriptedAPI
