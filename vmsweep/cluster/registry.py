"""Save and load the clusters that `vmsweep cluster up` has made from this machine.

Each cluster has one JSON file in the user's configuration folder. The files hold secrets, so only the user can read
them.
"""

import re
import secrets
from pathlib import Path
from typing import TypeVar

import platformdirs
from pydantic import BaseModel, Field, ValidationError

from vmsweep.cluster.rpc_server.ray_dashboard import Dashboard
from vmsweep.common import atomic
from vmsweep.common.errors import InputError, unknown

ConfigT = TypeVar("ConfigT", bound="ClusterConfig")


class ClusterConfig(BaseModel, extra="allow"):
    """The fields that every cluster's file has. Each kind of cluster adds its own in a subclass."""

    format: int = 1
    name: str
    kind: str | None = None
    """This is a key of the table in `kinds.py`. Read it with `kinds.kind_of`, since a file may lack it."""
    id: str = Field(default_factory=lambda: secrets.token_hex(6))
    """This tells the cluster from an earlier one of the same name."""
    token: str = Field(default_factory=lambda: secrets.token_hex(32))
    """Ray accepts only requests that carry this token."""
    ports: list[int] = []
    """Ray, its dashboard and its client server listen on these ports of the head, in that order."""

    @property
    def dashboard(self) -> Dashboard:
        """Return the dashboard's address as the head itself sees it."""
        return Dashboard(url=f"http://127.0.0.1:{self.ports[1]}", token=self.token)

    def read_as(self, subclass: type[ConfigT]) -> ConfigT:
        """Return a copy in which the fields of one kind of cluster are validated and typed."""
        try:
            return subclass.model_validate(self.model_dump())
        except ValidationError as error:
            raise _damaged(self.name, error) from None

    def save(self) -> None:
        path = _path(self.name)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic.replacing(path, shared=True) as draft:
            draft.touch(0o600)
            draft.write_text(self.model_dump_json(indent=2))

    def forget(self) -> None:
        _path(self.name).unlink(missing_ok=True)


def names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.json"))


def find(name: str) -> ClusterConfig | None:
    """Return the saved cluster of this name, or None if there is none."""
    try:
        return ClusterConfig.model_validate_json(_path(name).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        raise _damaged(name, error) from None


def load(name: str) -> ClusterConfig:
    """Return the saved cluster of this name, or raise `InputError` if there is none."""
    if config := find(name):
        return config
    raise InputError(f"{unknown('cluster', name, names())} `vmsweep cluster up` makes one.", about=name)


def _damaged(name: str, error: ValidationError) -> InputError:
    return InputError(f"{_path(name)} is damaged: {error.errors()[0]['msg']}.")


def _folder() -> Path:
    return platformdirs.user_config_path("vmsweep") / "clusters"


def _path(name: str) -> Path:
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,22}[a-z0-9])?", name) or name == "auto":
        raise InputError(
            f"{name!r} cannot name a cluster. Use up to 24 small letters, digits and hyphens, from a letter on.", name
        )
    return _folder() / f"{name}.json"
