"""Keep scorers.json, which lists the scorers that `vmsweep score` has added to a sweep.

The scores that these scorers give are not in that file. They are attempts in the store.
"""

from pathlib import Path

from inspect_ai.log import EvalLog
from pydantic import BaseModel, TypeAdapter, ValidationError

from vmsweep.common import atomic
from vmsweep.common.errors import InputError
from vmsweep.inspect_api import inspect_private
from vmsweep.records.episode_ids import EpisodeKey

FILE = "scorers.json"
METADATA_KEY = "added_by_vmsweep"
"""In a log's header, an added scorer's metadata has this key. Its value is the model that the scorer was given."""


class AddedScorer(BaseModel):
    key: str
    """This is a hash of the scorer's code, arguments and model."""
    name: str
    """The scorer's score has this name."""
    model: str | None
    definition: inspect_private.EvalScorer
    needs_sandbox: bool = False

    def store_key(self, episode: EpisodeKey) -> EpisodeKey:
        """Return the key under which the store keeps this scorer's attempts to score an episode."""
        return episode._replace(cell=f"{episode.cell}-{self.key}")


_SCORER_LIST = TypeAdapter(list[AddedScorer])


def read(sweep: Path) -> list[AddedScorer]:
    try:
        return _SCORER_LIST.validate_json((sweep / FILE).read_bytes())
    except FileNotFoundError:
        return []
    except ValidationError:
        raise InputError(f"{sweep / FILE} is damaged. Remove it, and add the scorers again.") from None


def write(sweep: Path, added: list[AddedScorer]) -> None:
    atomic.write(sweep / FILE, _SCORER_LIST.dump_json(added, indent=2))


def in_header(header: EvalLog, added: list[AddedScorer]) -> EvalLog:
    """Return a log's header with the added scorers listed after the task's own."""
    if not added:
        return header
    listed = [
        each.definition.model_copy(
            update={"score_name": each.name, "metadata": (each.definition.metadata or {}) | {METADATA_KEY: each.model}}
        )
        for each in added
    ]
    spec = header.eval.model_copy(update={"scorers": [*(header.eval.scorers or []), *listed]})
    return header.model_copy(update={"eval": spec})
