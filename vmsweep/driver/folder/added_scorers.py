"""The scorers that `vmsweep score` has added to a sweep: scorers.json. Their scores are attempts in the store."""

from pathlib import Path

from inspect_ai.log import EvalLog
from pydantic import BaseModel, TypeAdapter, ValidationError

from vmsweep.common import atomic
from vmsweep.common.errors import InputError
from vmsweep.inspect_api import inspect_private
from vmsweep.records.episode_ids import EpisodeKey

FILE = "scorers.json"
MARK = "added_by_vmsweep"
"""In such a scorer's metadata, in a log's header: the model that it was given."""


class AddedScorer(BaseModel):
    key: str
    """A hash of its code, arguments and model."""
    name: str
    """Of its score."""
    model: str | None
    definition: inspect_private.EvalScorer
    needs_sandbox: bool = False

    def place(self, episode: EpisodeKey) -> EpisodeKey:
        """Where the store has its attempts at an episode."""
        return episode._replace(cell=f"{episode.cell}-{self.key}")


_LIST = TypeAdapter(list[AddedScorer])


def read(sweep: Path) -> list[AddedScorer]:
    try:
        return _LIST.validate_json((sweep / FILE).read_bytes())
    except FileNotFoundError:
        return []
    except ValidationError:
        raise InputError(f"{sweep / FILE} is damaged. Remove it, and add the scorers again.") from None


def write(sweep: Path, added: list[AddedScorer]) -> None:
    atomic.write(sweep / FILE, _LIST.dump_json(added, indent=2))


def in_header(header: EvalLog, added: list[AddedScorer]) -> EvalLog:
    if not added:
        return header
    listed = [
        each.definition.model_copy(
            update={"score_name": each.name, "metadata": (each.definition.metadata or {}) | {MARK: each.model}}
        )
        for each in added
    ]
    spec = header.eval.model_copy(update={"scorers": [*(header.eval.scorers or []), *listed]})
    return header.model_copy(update={"eval": spec})
