"""The user's logins to registries: those of Docker on this machine, and those that came with a sweep to a cluster."""

import contextlib
import itertools
import os
import queue
import threading
import time
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field

from vmsweep.common import secrets

HELPER_SECONDS = 30
KEPT_SECONDS = 300  # so that a sweep that waits takes up a new `docker login`
PREFIX = "VMSWEEP_LOGIN_"
# The names of the last two mark them as keys, so every process that has them redacts them.
_VARIABLES = {"username": "USER", "password": "PASSWORD", "identity_token": "TOKEN"}


@dataclass(frozen=True)
class Login:
    username: str = ""
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)


@dataclass
class Logins:
    """The logins to one registry, and what has been learnt about them."""

    found: list[Login]
    problem: str | None
    """Why Docker's login cannot be read, if it cannot."""
    read_at: float = field(default_factory=time.monotonic)
    stale: set[Login] = field(default_factory=set)
    """These were refused where another login, or none, was accepted."""

    def in_order(self) -> list[Login | None]:
        """List the logins as they are to be tried. None stands for asking without one."""
        fresh = [login for login in self.found if login not in self.stale]
        return [*fresh, None, *(login for login in self.found if login in self.stale)]


_known: dict[str, Logins] = {}
_reading = threading.Lock()


def of(host: str) -> Logins:
    """Return this machine's own login and then the one that was sent. This blocks while a credential helper runs."""
    with _reading:
        if host not in _known or time.monotonic() - _known[host].read_at > KEPT_SECONDS:
            own, problem = _from_docker(host)
            _known[host] = Logins(list(dict.fromkeys(filter(None, [own, _sent(host)]))), problem)
        return _known[host]


def forget() -> None:
    _known.clear()


def as_variables(hosts: Iterable[str]) -> dict[str, str]:
    """Return the environment variables that give a cluster's nodes the user's logins to these registries."""
    variables = {}
    with_login = ((host, found[0]) for host in sorted(hosts) if (found := of(host).found))
    for number, (host, login) in enumerate(with_login, 1):
        variables[f"{PREFIX}{number}_HOST"] = host
        for attribute, name in _VARIABLES.items():
            variables[f"{PREFIX}{number}_{name}"] = getattr(login, attribute)
    return variables


def hosts_in(variables: dict[str, str]) -> list[str]:
    return [value for name, value in variables.items() if name.startswith(PREFIX) and name.endswith("_HOST")]


def _sent(host: str) -> Login | None:
    for number in itertools.takewhile(lambda number: f"{PREFIX}{number}_HOST" in os.environ, itertools.count(1)):
        if os.environ[f"{PREFIX}{number}_HOST"] == host:
            return Login(**{key: os.environ.get(f"{PREFIX}{number}_{name}", "") for key, name in _VARIABLES.items()})
    return None


def _from_docker(host: str) -> tuple[Login | None, str | None]:
    """Return the login in Docker's config.json or its credential helper, or else why that cannot be read."""
    answers: queue.SimpleQueue[tuple[Login | None, str | None]] = queue.SimpleQueue()
    # A helper may wait for ever for a passphrase, and Docker's library gives it no timeout.
    threading.Thread(target=lambda: answers.put(_ask_docker(host)), daemon=True).start()
    with contextlib.suppress(queue.Empty):
        return answers.get(timeout=HELPER_SECONDS)
    return None, f"its credential helper gave no answer in {HELPER_SECONDS} s"


def _ask_docker(host: str) -> tuple[Login | None, str | None]:
    import docker.auth

    problem = "its config.json is damaged"
    try:
        config = docker.auth.load_config()
        if helper := config.get_credential_store(host):
            problem = f"the credential helper docker-credential-{helper} is not installed, or has failed"
        warnings.filterwarnings("ignore", "docker-credential-.* not installed")
        found = {name.lower(): value for name, value in (config.resolve_authconfig(host) or {}).items()}
    except Exception:
        # The library raises many kinds of error here, and their texts may quote the login, so none is passed on.
        return None, problem
    login = Login(*(str(found.get(name) or "") for name in ("username", "password", "identitytoken")))
    for secret in (login.password, login.identity_token):
        secrets.remember(f"login to {host}", secret)
    return (login if login.password or login.identity_token else None), None
