"""Register the sandbox provider, scripted models, judge and tasks. Inspect imports this module as an entry point."""

from inspect_ai.model import ModelAPI, modelapi

from vmsweep.tasks import catalog
from vmsweep.tasks.grading.judge import judge
from vmsweep.tasks.scripted_models import ScriptedAPI
from vmsweep.workers.sandbox.provider import VmSandbox

__all__ = ["VmSandbox", "judge", "scripted"]


@modelapi(name="scripted")
def scripted() -> type[ModelAPI]:
    return ScriptedAPI


catalog.benchmarks()  # This imports each benchmark's module, which registers its task.
