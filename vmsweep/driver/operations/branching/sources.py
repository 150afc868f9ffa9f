"""Find the episode that is to be branched, and the sweep of one row that would run it again."""

import glob
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inspect_ai.log import EvalLog, EvalSample, read_eval_log, read_eval_log_sample, read_eval_log_sample_summaries

from vmsweep.common.errors import InputError, unknown
from vmsweep.contracts.grader import OUTCOME
from vmsweep.driver.folder import stored_stacks
from vmsweep.driver.operations.branching import from_log
from vmsweep.driver.plan import stored_limits
from vmsweep.driver.plan.hashes.identity import OVERRIDES, as_json
from vmsweep.driver.report import read_logs
from vmsweep.driver.results.stored_sweep import StoredSweep
from vmsweep.driver.settings import resolving
from vmsweep.driver.settings.sweep_settings import Sweep
from vmsweep.records import episode_ids
from vmsweep.records.replay.branch import METADATA_KEY, PARAMETERS, BranchFacts, Insertions
from vmsweep.records.sandbox.stack import Image
from vmsweep.records.sandbox.vm_limits import SweepLimits
from vmsweep.records.settings.task_overrides import LIMITS
from vmsweep.tasks import catalog


@dataclass(frozen=True)
class SourceEpisode:
    """All that a sweep of branches needs of their source. It holds no path, so it can travel to a cluster."""

    title: str
    recording: bytes
    calls_before_compaction: int | None
    """If its provider compacted the conversation, only this many of the recording's calls can be replayed."""
    outcome: str | None
    insertions: Insertions
    """If the source is itself a branch, these messages were inserted into it. Its solver does not send them."""
    images: dict[str, Image] = field(default_factory=dict)
    """The source's sweep pinned these images, by name."""
    agents: dict[str, Any] = field(default_factory=dict)
    """The source's manifest has these entries for its coding agents."""
    limits: SweepLimits | None = None
    """The source's VMs had these limits wherever its task set none."""


def find(path: Path, episode: str, task: str | None = None) -> tuple[SourceEpisode, Sweep]:
    """Return the named episode of a sweep's folder or of a log, and the sweep that has its settings and its row.

    `task` names the episode's task, if that is not where it was when the episode ran.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a sweep's folder, or an Inspect log.")
    if not (path / "manifest.json").exists() and (log := max(path.glob("*.eval"), default=None)):
        raise InputError(f"{path} is a folder of Inspect logs. Name the log that has the episode, such as {log}.")
    source, keys = _in_sweep(path, episode) if path.is_dir() else _in_log(path, episode)
    if not source.recording:
        raise InputError(f"The episode {source.title} has no reply of a model, so it has no turn to branch from.")
    keys["tasks"] = [task or keys["tasks"]]
    keys = {name: value for name, value in keys.items() if value not in (None, {}, [])}
    return source, resolving.validated(keys, lambda _: f"In the settings of {source.title}")


def _in_sweep(folder: Path, episode: str) -> tuple[SourceEpisode, dict[str, Any]]:
    sweep = StoredSweep(folder)
    cell, row, epoch = sweep.find(episode)
    name = episode_ids.name(cell.id, row.sample.id, epoch)
    entry = next(each for each in sweep.manifest["cells"] if each["id"] == cell.id)
    episodes = sweep.episodes(cell)
    if episodes.state(row, epoch) == "missing":
        raise InputError(f"The episode {name} has not finished. Repeat the command that started it, to go on with it.")
    if entry.get("board"):
        raise InputError(f"The episode {name} had a message board, through which its branches would sway each other.")
    sample = episodes.sample(row, epoch)
    stack = stored_stacks.as_stored(folder, row.stack or "")
    source = SourceEpisode(
        title=f"{name} of {folder.absolute().name}",
        recording=from_log.recording(sample),
        calls_before_compaction=from_log.calls_before_compaction(sample),
        outcome=str(sample.scores[OUTCOME].value) if cell.grader and sample.scores else None,
        insertions=_insertions(cell.header),
        images=stored_stacks.pinned_images(folder, [stack]) if stack else {},
        agents=sweep.manifest.get("agents", {}),
        limits=stored_limits.of_manifest(sweep.manifest),
    )
    spec = cell.header.eval
    overrides = dict(entry.get(OVERRIDES, {}))
    overrides["model_roles"] = {
        role: list(map(_as_model, each)) for role, each in overrides.get("model_roles", {}).items()
    }
    if (sandbox := overrides.get("sandbox")) and sandbox != "docker":
        overrides["sandbox"] = f"docker:{sandbox}"
    # The manifest leaves out the parameters that only choose rows, and has those of a branch beside the task's.
    row_parameters = catalog.rules_for(entry["task"]).row_parameters
    params = {name: value for name, value in as_json(spec.task_args_passed).items() if name in row_parameters}
    params |= {name: value for name, value in entry["params"].items() if name not in _branch_parameters(cell.header)}
    keys = {
        "tasks": entry["task"],
        "params": params,
        "models": [
            _as_model({"model": entry["model"], "base_url": entry["model_base_url"], "args": entry["model_args"]})
        ],
        "generate_args": entry["generate_args"],
        "network": entry["network"],
        "sample_shuffle": spec.config.sample_shuffle,
        "validate": entry["validated"],
        **overrides,
    }
    keys = _with_paths_from_here(keys, entry.get("files", {}))
    return source, keys | {"sample_ids": [glob.escape(str(sample.id))], "images": stack and stack.substitutes}


def _insertions(header: EvalLog) -> Insertions:
    facts = BranchFacts.of(header.eval.metadata)
    return facts.insertions if facts else ()


def _branch_parameters(header: EvalLog) -> set[str]:
    return set(PARAMETERS) if METADATA_KEY in (header.eval.metadata or {}) else set()


def _as_model(logged: Mapping[str, Any]) -> dict[str, Any]:
    """Turn Inspect's description of a model into an entry of `models`. A key must come from the environment again."""
    arguments = {
        name: value for name, value in (logged.get("args") or {}).items() if "redacted" not in str(value).lower()
    }
    settings = {name: value for name, value in (logged.get("config") or {}).items() if value is not None}
    return {
        "model": logged["model"],
        "base_url": logged.get("base_url"),
        "model_args": arguments,
        "generate_args": settings,
    }


def _with_paths_from_here(value: Any, files: Mapping[str, Mapping[str, Any]]) -> Any:
    """Replace each relative path that the source's command gave, if it leads nowhere from the current folder."""
    if isinstance(value, dict):
        return {name: _with_paths_from_here(each, files) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_paths_from_here(each, files) for each in value]
    if isinstance(value, str) and (file := files.get(value)):
        function = file.get("function", "")
        if not Path(value.removesuffix(function)).expanduser().exists():
            return file["path"] + function
    return value


def _in_log(path: Path, episode: str) -> tuple[SourceEpisode, dict[str, Any]]:
    with read_logs.readable(path):
        header = read_eval_log(path.absolute(), header_only=True)
        sample = _sample_of_log(path.absolute(), episode)
    spec, config = header.eval, as_json(header.eval.config)
    source = SourceEpisode(
        f"{sample.id}:{sample.epoch} of {path.name}",
        from_log.recording(sample),
        from_log.calls_before_compaction(sample),
        outcome=None,
        insertions=_insertions(header),
    )
    roles = as_json(spec.model_roles or {})
    limits = {name: config.get(name) for name in LIMITS}
    if config.get("token_limit_type") not in (None, "all"):
        limits["token_limit"] = f"{config['token_limit_type']}:{config['token_limit']}"
    name = spec.task_registry_name or spec.task
    return source, {
        "tasks": f"{spec.task_file}@{name.rpartition('/')[2]}" if spec.task_file else name,
        "params": as_json(spec.task_args_passed),
        "models": [_as_model({"model": spec.model, "base_url": spec.model_base_url, "args": spec.model_args})],
        "generate_args": as_json(spec.model_generate_config) | as_json(header.plan.config),
        "model_roles": {
            role: list(map(_as_model, each if isinstance(each, list) else [each])) for role, each in roles.items()
        },
        "solver": spec.solver,
        "solver_args": as_json(spec.solver_args_passed),
        "approval": config.get("approval"),
        "sandbox": _sandbox_of(header),
        "sample_shuffle": config.get("sample_shuffle"),
        "sample_ids": [glob.escape(str(sample.id))],
        **limits,
    }


def _sandbox_of(header: EvalLog) -> str | None:
    """Return the log's sandbox in the form of `--sandbox`, since that flag may have given the task its only one."""
    sandbox = header.eval.sandbox
    if sandbox and isinstance(sandbox.config, str) and Path(sandbox.config).exists():
        return f"docker:{sandbox.config}"
    return "docker" if sandbox and sandbox.config is None else None


def _sample_of_log(path: Path, episode: str) -> EvalSample:
    summaries = read_eval_log_sample_summaries(path)
    for cell, id, epoch in episode_ids.possible_meanings(episode):
        found = [each for each in summaries if not cell and str(each.id) == id and epoch in (None, each.epoch)]
        if len(found) > 1:
            raise InputError(f"{path.name} has {len(found)} epochs of the sample {id}. Name one, as in {id}:1.")
        if found:
            return read_eval_log_sample(path, found[0].id, found[0].epoch)
    problem = unknown("episode", episode, {str(each.id) for each in summaries})
    raise InputError(f"{problem} An episode of a log is SAMPLE or SAMPLE:EPOCH.")
