"""The clusters that `vmsweep cluster up` has made from this machine. Their files hold secrets."""

import hashlib
import re
import secrets
from pathlib import Path

import platformdirs
from pydantic import BaseModel, Field, ValidationError

from vmsweep.cluster.rpc_server.ray_dashboard import Dashboard
from vmsweep.common import atomic
from vmsweep.common.errors import InputError, unknown


class AwsSettings(BaseModel):
    region: str
    ssh_from: list[str]
    max_nodes: int = 10
    spot: bool = False
    instance_types: list[str] = ["m8i.4xlarge", "c8i.8xlarge", "r8i.4xlarge"]
    head_type: str = "m7i.xlarge"
    disk_gib: int = 300
    idle_minutes: float = 60
    subnets: list[str] = []
    ami: str | None = None


class ClusterConfig(BaseModel):
    format: int = 1
    name: str
    id: str = Field(default_factory=lambda: secrets.token_hex(6))
    token: str = Field(default_factory=lambda: secrets.token_hex(32))
    ports: list[int] = []
    """On the head: Ray's own, its dashboard's, and its client server's."""
    hosts: list[str] = []
    """For SSH. The first is the head."""
    head_address: str | None = None
    allow_emulation: bool = False
    aws: AwsSettings | None = None
    account: str | None = None
    ssh_key: str | None = None

    @property
    def dashboard(self) -> Dashboard:
        return Dashboard(url=f"http://127.0.0.1:{self.ports[1]}", token=self.token)

    def node(self, host: str) -> str:
        """What its folder there is called. Hosts may share a home folder."""
        return f"{self.id}-{label(host)}"

    def save(self) -> None:
        path = _path(self.name)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic.replacing(path, shared=True) as draft:
            draft.touch(0o600)
            draft.write_text(self.model_dump_json(indent=2))

    def forget(self) -> None:
        _path(self.name).unlink(missing_ok=True)


def label(host: str) -> str:
    """Fit for a file's name, and for a label of Ray's."""
    return hashlib.sha256(host.encode()).hexdigest()[:12]


def names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.json"))


def find(name: str) -> ClusterConfig | None:
    try:
        return ClusterConfig.model_validate_json(_path(name).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        raise InputError(f"{_path(name)} is damaged: {error.errors()[0]['msg']}.") from None


def load(name: str) -> ClusterConfig:
    if found := find(name):
        return found
    raise InputError(f"{unknown('cluster', name, names())} `vmsweep cluster up` makes one.", about=name)


def _folder() -> Path:
    return platformdirs.user_config_path("vmsweep") / "clusters"


def _path(name: str) -> Path:
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,22}[a-z0-9])?", name) or name == "auto":
        raise InputError(
            f"{name!r} cannot name a cluster. Use up to 24 small letters, digits and hyphens, from a letter on.", name
        )
    return _folder() / f"{name}.json"
