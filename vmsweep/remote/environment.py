"""Choose the environment variables, keys among them, that a sweep needs on a cluster."""

import contextlib
import os
import re

from vmsweep.common.errors import InputError
from vmsweep.compose.variables import names_to_pass
from vmsweep.driver.operations.operation import Operation, ScoreAgain
from vmsweep.driver.plan.cells import Plan
from vmsweep.driver.plan.hashes import named_files
from vmsweep.driver.plan.hashes.identity import as_json
from vmsweep.inspect_api import inspect_private, loading
from vmsweep.records.jobs import CellSpec
from vmsweep.vm_images.images import pull_needs
from vmsweep.vm_images.sources import logins

# These VMSWEEP_ variables concern the sweep, so they are sent. Those that concern the cache are each node's own.
_SETTINGS = (
    "ALLOW_EMULATION",
    "BUILD_NETWORK",
    "PASS_ENV",
    "IMAGE_SOURCE",
    "INSECURE_REGISTRIES",
    "TIME_FACTOR",
    "VM_LIMITS",
    "SILENCE_SECONDS",
)
# A provider's key is sent together with the provider's variables that end in these words, such as OPENAI_BASE_URL.
_PROVIDER_SUFFIXES = ("BASE_URL", "ORG_ID", "PROJECT_ID", "API_VERSION", "AUTH_TOKEN")
_LOCAL_PROVIDERS = {"hf", "vllm", "sglang"}  # Making a model of one of these providers would load its weights.


def needed(operation: Operation, plan: Plan) -> dict[str, str]:
    """Return the variables to send. Raise `InputError` if one that `--send-env` names is not set."""
    settings = operation.settings
    for name in settings.send_env:
        if name not in os.environ:
            raise InputError(f"{name} is to be sent to the cluster, but is not set here, nor in .env.", about=name)
    names = {*settings.send_env, *names_to_pass(settings.pass_env)}
    names |= {"INSPECT_EVAL_MODEL_BASE_URL", *(f"VMSWEEP_{name}" for name in _SETTINGS)}
    for key in _key_variables(operation, plan):
        provider = re.sub(r"(_API)?_(KEY|TOKEN)$", "", key)
        names |= {key, *(f"{provider}_{setting}" for setting in _PROVIDER_SUFFIXES)}
    own = {name: os.environ[name] for name in sorted(names) if name in os.environ}
    return own | logins.as_variables(pull_needs.hosts_for_logins(plan.stacks))


def _key_variables(operation: Operation, plan: Plan) -> set[str]:
    """Return the names of the variables that hold the models' keys.

    That covers the cells' models and roles, and any model that the arguments of a task, solver or scorer name.
    """
    models = [cell.task.model for cell in plan.cells]
    for cell in plan.cells:
        for role in (cell.task.model_roles or {}).values():
            models += role if isinstance(role, list) else [role]
    providers = set(inspect_private.provider_names())
    if isinstance(operation, ScoreAgain):
        described: object = operation.scorer_args
    else:
        described = [[cell.header.eval, cell.header.plan] for cell in plan.cells]
    for name in {text for text in named_files.texts(as_json(described)) if re.fullmatch(r"[\w-]+/[\w./:@-]+", text)}:
        if name.partition("/")[0] in providers - _LOCAL_PROVIDERS:
            with contextlib.suppress(InputError):
                models.append(loading.make_model(CellSpec("", {}, name)))
    found = set()
    for api in (model.api for model in models if model):
        # A provider lists the variables of every service that it can talk to, so prefer the one whose key it uses.
        in_use = [key for key in api.api_key_vars if os.environ.get(key, "") == api.api_key]
        found.update(in_use or api.api_key_vars)
    return found
