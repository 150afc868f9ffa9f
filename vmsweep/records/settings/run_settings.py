"""Declare every setting that holds for a whole sweep.

A field here is at once a flag, a key of the sweep file and a field of `vmsweep.Sweep`. The driver and every worker
get the whole object, so a new setting needs only its declaration here and the code that uses it.
"""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, with_config

from vmsweep.common.user_input.sizes import MAX_SLOTS
from vmsweep.records.settings.declaration import CLUSTER, MODELS, SANDBOXES, SPENDING, TASKS, Setting
from vmsweep.records.settings.models import ModelList
from vmsweep.records.settings.value_types import (
    STRICT_KEYS,
    Amount,
    Count,
    CountOrText,
    NameList,
    OptionalPath,
    comma_list,
    image_pairs,
    limit_pairs,
    parse_tokens,
    words_with_blanks,
)

# These groups of commands share flags. Each group is named after what its commands do.
_CALL_MODELS = ("run", "score")
_RUN_JOBS = ("run", "validate", "score")
_PLAN_SANDBOXES = ("run", "validate", "images build")
_START_VMS = (*_RUN_JOBS, "shell", "images build")


@with_config(STRICT_KEYS)
@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a sweep is run: its models, sandboxes, budgets and cluster. `Sweep` adds the tasks."""

    models: Annotated[
        ModelList,
        Setting(
            "An Inspect model. Repeat it for more.",
            "PROVIDER/NAME",
            flags=("--model",),
            repeats=True,
            parse=comma_list,
            section=MODELS,
        ),
    ] = ()
    model_args: Annotated[
        dict[str, Any],
        Setting(
            "An argument for every model's provider.",
            "NAME=VALUE",
            flags=("-M",),
            commands=_CALL_MODELS,
            repeats=True,
            section=MODELS,
        ),
    ] = field(default_factory=dict)
    model_base_url: Annotated[
        str | None,
        Setting(
            "Where the models' service is.",
            "URL",
            commands=_CALL_MODELS,
            blank_means="each provider's usual service",
            section=MODELS,
        ),
    ] = None
    epochs_reducer: Annotated[
        NameList,
        Setting("How to combine a sample's epochs: mean, max, pass_at_2, ...", "A,B", parse=comma_list, section=TASKS),
    ] = ()
    no_epochs_reducer: Annotated[
        bool, Setting("Count each epoch as a sample of its own in the metrics.", section=TASKS)
    ] = False
    log_model_api: Annotated[
        bool | None,
        Setting(
            "Log every raw request and response, or none. Default: an episode's first few.",
            flags=("--log-model-api/--no-log-model-api",),
        ),
    ] = None
    out: Annotated[
        OptionalPath,
        Setting(
            "A folder, or s3://BUCKET/PREFIX. Default: one under runs/.",
            "PATH",
            commands=("run", "validate"),
            parse=Path,
        ),
    ] = None
    slots: Annotated[
        Annotated[Count, Field(le=MAX_SLOTS)] | None,
        Setting("The most jobs at once per node. Default: all that fit.", "N", commands=_RUN_JOBS, section=SANDBOXES),
    ] = None
    vm_limits: Annotated[
        dict[str, str],
        Setting(
            "A limit for sandboxes whose task sets none. Default: memory=8g,cpus=4,disk=64g,processes=16384.",
            "NAME=VALUE",
            flags=("--vm-limit",),
            commands=_PLAN_SANDBOXES,
            repeats=True,
            parse=limit_pairs,
            section=SANDBOXES,
        ),
    ] = field(default_factory=dict)

    network: Annotated[
        NameList,
        Setting(
            "What sandboxes may reach. Default: none.",
            "none|public|HOST,...",
            commands=_PLAN_SANDBOXES,
            parse=words_with_blanks,
            refuses_off=True,
            section=SANDBOXES,
        ),
    ] = ()
    build_network: Annotated[
        NameList,
        Setting(
            "What Dockerfile builds may reach. Default: public.",
            "none|public|HOST,...",
            commands=_PLAN_SANDBOXES,
            parse=words_with_blanks,
            refuses_off=True,
            section=SANDBOXES,
        ),
    ] = ()
    images: Annotated[
        dict[str, str],
        Setting(
            "Use another image, or an archive. A * in NAME matches any text, and a * in OTHER repeats it.",
            "NAME=OTHER",
            flags=("--image",),
            commands=_START_VMS,
            repeats=True,
            parse=image_pairs,
            section=SANDBOXES,
        ),
    ] = field(default_factory=dict)
    image_source: Annotated[
        NameList,
        Setting(
            "Whose SWE-bench images to use, or a mirror of Docker Hub. Default: epoch, for the built-in SWE tasks.",
            "epoch|official|MIRROR",
            commands=_PLAN_SANDBOXES,
            parse=words_with_blanks,
            section=SANDBOXES,
        ),
    ] = ()
    pass_env: Annotated[
        NameList,
        Setting(
            "Let compose files read this host variable.",
            "NAME",
            commands=_START_VMS,
            repeats=True,
            parse=comma_list,
            section=SANDBOXES,
        ),
    ] = ()
    allow_mounts: Annotated[
        NameList,
        Setting(
            "Let compose files mount what is in this folder of the host.",
            "FOLDER",
            flags=("--allow-mount",),
            commands=_PLAN_SANDBOXES,
            repeats=True,
            section=SANDBOXES,
        ),
    ] = ()
    allow_emulation: Annotated[
        bool,
        Setting(
            "Run without KVM: slower, and with no promise of isolation.",
            commands=(*_START_VMS, "doctor"),
            section=SANDBOXES,
        ),
    ] = False
    validate: Annotated[bool, Setting("Check a built-in task's rows first. Default: yes.", section=TASKS)] = True
    keep_files: Annotated[
        bool, Setting("Keep each episode's final files, for score and shell. Default: yes.", section=SANDBOXES)
    ] = True

    max_connections: Annotated[
        Count | None, Setting("Calls at once per model, over all nodes.", "N", commands=_CALL_MODELS, section=SPENDING)
    ] = None
    model_patience: Annotated[
        Amount | None,
        Setting(
            "Stop a model's cells when none of its calls has succeeded for this long. Default: 15.",
            "MINUTES",
            commands=_CALL_MODELS,
            section=SPENDING,
        ),
    ] = None
    token_budget: Annotated[
        CountOrText | None,
        Setting(
            "The most tokens that the whole sweep may use, such as 400M.",
            "N",
            blank_means="no budget",
            section=SPENDING,
        ),
    ] = None
    cost_budget: Annotated[
        Amount | None,
        Setting("The most that the whole sweep may cost.", "DOLLARS", blank_means="no budget", section=SPENDING),
    ] = None
    pilot: Annotated[
        Count | None,
        Setting("Run only N episodes of each cell, and estimate the cost of the rest.", "N", section=SPENDING),
    ] = None
    model_cost_config: Annotated[
        OptionalPath, Setting("Each model's prices, as in Inspect.", "FILE", section=SPENDING)
    ] = None

    cluster: Annotated[
        str | None,
        Setting(
            "Run on a cluster from `vmsweep cluster up`, or on your own Ray.",
            "NAME|ADDRESS",
            commands=(*_RUN_JOBS, "shell", "demo"),
            refuses_off=True,
            section=CLUSTER,
        ),
    ] = None
    send: Annotated[
        NameList,
        Setting("A further file or folder for the cluster.", "PATH", commands=_RUN_JOBS, repeats=True, section=CLUSTER),
    ] = ()
    send_env: Annotated[
        NameList,
        Setting(
            "A further variable for the cluster.",
            "NAME",
            commands=_RUN_JOBS,
            repeats=True,
            parse=comma_list,
            section=CLUSTER,
        ),
    ] = ()
    requirements: Annotated[
        NameList,
        Setting(
            "A requirements file for pip on the cluster.", "FILE", commands=_RUN_JOBS, repeats=True, section=CLUSTER
        ),
    ] = ()

    @property
    def substitutes(self) -> list[str]:
        """Return `images` as texts of the form `NAME=OTHER`, which is the form of VMSWEEP_IMAGES too."""
        return [f"{name}={other}" for name, other in self.images.items()]

    @property
    def budgeted_tokens(self) -> int | None:
        """Return the token budget as a number. Raise `InputError` if it is not one."""
        return None if self.token_budget is None else parse_tokens(self.token_budget)


def without_tasks(settings: Settings) -> Settings:
    """Return only the fields that this module declares, since a worker has no use for a sweep's list of tasks."""
    return Settings(**{each.name: getattr(settings, each.name) for each in dataclasses.fields(Settings)})
