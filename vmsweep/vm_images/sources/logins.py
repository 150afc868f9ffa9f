"""Find the user's logins to registries.

A login comes from Docker's configuration on this machine or, on a cluster's node, from environment variables that were
sent with the sweep.
"""

import contextlib
import os
import queue
import threading
import time
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field

from vmsweep.common import secrets

HELPER_SECONDS = 30
KEPT_SECONDS = 300  # Logins are read again after this long, so that a waiting sweep notices a new `docker login`.
PREFIX = "VMSWEEP_LOGIN_"
# The suffixes PASSWORD and TOKEN mark a variable as a secret, so every process that has it redacts its value.
_VARIABLES = {"username": "USER", "password": "PASSWORD", "identity_token": "TOKEN"}


@dataclass(frozen=True)
class Login:
    username: str = ""
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)


@dataclass
class RegistryLogins:
    """This holds the logins to one registry, and what has been learnt about them."""

    found: list[Login]
    problem: str | None
    """This says why Docker's login cannot be read, and is None if it can."""
    read_at: float = field(default_factory=time.monotonic)
    stale: set[Login] = field(default_factory=set)
    """The registry refused these logins, and then accepted another login or a request without one."""

    def in_order(self) -> list[Login | None]:
        """List the logins as they are to be tried. None stands for asking without one."""
        fresh = [login for login in self.found if login not in self.stale]
        return [*fresh, None, *(login for login in self.found if login in self.stale)]


_known: dict[str, RegistryLogins] = {}
_reading = threading.Lock()


def for_host(host: str) -> RegistryLogins:
    """Return the logins to a registry: first this machine's own, and then the one that was sent with the sweep.

    This blocks while a credential helper runs.
    """
    with _reading:
        if host not in _known or time.monotonic() - _known[host].read_at > KEPT_SECONDS:
            own, problem = _from_docker(host)
            found = [login for login in (own, _from_variables(host)) if login]
            _known[host] = RegistryLogins(found=list(dict.fromkeys(found)), problem=problem)
        return _known[host]


def forget() -> None:
    """Drop the logins that have been read, so that the next request reads them again."""
    _known.clear()


def as_variables(hosts: Iterable[str]) -> dict[str, str]:
    """Return the environment variables that give a cluster's nodes the user's logins to these registries."""
    variables = {}
    number = 0
    for host in sorted(hosts):
        found = for_host(host).found
        if not found:
            continue
        number += 1
        variables[f"{PREFIX}{number}_HOST"] = host
        for attribute, name in _VARIABLES.items():
            variables[f"{PREFIX}{number}_{name}"] = getattr(found[0], attribute)
    return variables


def hosts_in(variables: dict[str, str]) -> list[str]:
    """List the registries whose logins are among these variables from `as_variables`."""
    return [value for name, value in variables.items() if name.startswith(PREFIX) and name.endswith("_HOST")]


def _from_variables(host: str) -> Login | None:
    number = 1
    while f"{PREFIX}{number}_HOST" in os.environ:
        if os.environ[f"{PREFIX}{number}_HOST"] == host:
            return Login(**{key: os.environ.get(f"{PREFIX}{number}_{name}", "") for key, name in _VARIABLES.items()})
        number += 1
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
