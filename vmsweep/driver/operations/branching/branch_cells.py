"""Make a cell for each turn and arm of a branching, from the one cell that each of its models has."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from vmsweep.common.errors import InputError
from vmsweep.common.hashing import fingerprint
from vmsweep.common.text import counted
from vmsweep.driver.operations.branching import from_log
from vmsweep.driver.operations.branching.sources import SourceEpisode
from vmsweep.driver.plan import stored_limits
from vmsweep.driver.plan.cells import Cell, Plan
from vmsweep.driver.plan.planner import MAX_CELLS, MAX_EPISODES
from vmsweep.inspect_api import conversations
from vmsweep.records.replay.branch import CONTROL, METADATA_KEY, BranchFacts, BranchPoint
from vmsweep.records.replay.recording import Recording

_HASH_DIGITS = 12


@dataclass(frozen=True)
class Branching:
    """This says where and how an episode is to be branched."""

    source: SourceEpisode
    at: list[int] | None
    """Each of these numbers of turns is a branch point. None stands for all of them."""
    messages: dict[str, str] = field(default_factory=dict)
    """This has the message of each arm but the control, by the arm's name."""
    allow_divergence: bool = False


def expand(plan: Plan, branching: Branching) -> Plan:
    """Replace each cell of a plan of the source's row by the cells of its branches."""
    source = branching.source
    recording = Recording.parse(source.recording)
    turns = from_log.outline(recording)
    points = list(_points(branching, recording))
    episodes = len(points) * sum(cell.epochs for cell in plan.cells)
    if len(points) * len(plan.cells) > MAX_CELLS or episodes > MAX_EPISODES:
        raise InputError(
            f"A sweep may have {MAX_CELLS:,} cells and {MAX_EPISODES:,} episodes. Give fewer turns to --at."
        )
    source_hash = _hash(recording)
    # A later run may have other files in its sample, so it shares no prefix with this one.
    run = secrets.token_hex(8)
    cells: dict[str, Cell] = {}
    for cell in plan.cells:
        if cell.board:
            raise InputError("Branches cannot have a message board, through which they would sway each other.")
        # The model, its settings and the inserted message come after the prefix, so branches share it across those.
        before_model = [run, cell.spec.params, vars(cell.spec.overrides), cell.spec.network]
        for at, arm in points:
            say = branching.messages.get(arm)
            inherited = tuple((after, text) for after, text in source.insertions if after <= at and after < len(turns))
            prefix_key = fingerprint([repr(before_model), at])
            point = BranchPoint(source_hash, at, say, branching.allow_divergence, prefix_key, inherited)
            facts = BranchFacts(
                source=source_hash,
                title=source.title,
                outcome=source.outcome,
                turns=len(turns),
                outline=[] if cells else turns,
                at=at,
                arm=arm,
                say=say,
                inherited=inherited,
            )
            made = _as_branch(cell, point, facts, has_arms=bool(branching.messages))
            id = made.identity.new_id(cells)
            cells[id] = replace(made, id=id, source_recording=source.recording)
    stacks = stored_limits.applied(plan.stacks, source.limits, f"The episode {source.title}")
    return replace(plan, cells=list(cells.values()), stacks=stacks)


def _hash(source: Recording) -> str:
    """Hash what was said in the source, and not the form in which Inspect stores that, which its releases change."""
    replies = [call.reply.output.message for call in source.turns if call.reply]
    said = [[each.text for each in source.messages], conversations.outline(replies)]
    return fingerprint(said)[:_HASH_DIGITS]


def _points(branching: Branching, recording: Recording) -> Iterator[tuple[int, str]]:
    """Yield each branch point with the name of each of its arms. No message can follow the last turn."""
    turns = len(recording.turns)
    compacted = branching.source.calls_before_compaction
    last = turns if compacted is None else sum(each.number < compacted for each in recording.turns)
    asked = range(last + 1) if branching.at is None else branching.at
    if beyond := [at for at in asked if at > turns]:
        raise InputError(
            f"The episode {branching.source.title} has {counted(turns, 'turn')}, so it has no turn {beyond[0]}."
        )
    if max(asked) > last:
        raise InputError(
            f"After turn {last}, the model's provider compacted the conversation, and a log does not hold the result. "
            "Branch at that turn or an earlier one."
        )
    if branching.messages and list(asked) == [turns]:
        raise InputError(
            f"The episode ended with its turn {turns}, so no message can follow that. Give an earlier turn."
        )
    for at in asked:
        yield at, CONTROL
        if at < turns:
            yield from ((at, arm) for arm in branching.messages)


def _as_branch(cell: Cell, point: BranchPoint, facts: BranchFacts, has_arms: bool) -> Cell:
    given = cell.identity.given
    if shared := sorted(point.as_parameters().keys() & {*given["params"], *cell.identity.defaults}):
        raise InputError(f"The task has a parameter {shared[0]}, and a branch needs that name for itself.")
    axes = {"at": str(point.at)} | ({"say": facts.arm} if has_arms else {})
    values: dict[str, Any] = {"at": point.at, "say": point.say}
    names = replace(
        cell.names,
        axes=cell.names.axes | axes,
        hashes=cell.names.hashes | {axis: fingerprint(values[axis])[:_HASH_DIGITS] for axis in axes},
    )
    spec = cell.header.eval
    # Inspect's viewer takes logs that share these ids for retries of one eval.
    ids = {name: fingerprint([getattr(spec, name), values])[:22] for name in ("eval_id", "task_id")}
    metadata = (spec.metadata or {}) | {METADATA_KEY: facts.model_dump()}
    return replace(
        cell,
        identity=replace(cell.identity, given=given | {"params": given["params"] | point.as_parameters()}),
        label=names.label,
        names=names,
        spec=replace(cell.spec, branch=point),
        header=cell.header.model_copy(update={"eval": spec.model_copy(update=ids | {"metadata": metadata})}),
    )
