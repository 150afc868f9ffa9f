"""A sandbox that a task puts together itself, from a format other than Compose's."""

import json
import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel

_REFERENCE = re.compile(r"\$\{([_A-Za-z]\w*)(?::-(.*))?\}", re.ASCII | re.DOTALL)


class Composition(BaseModel, frozen=True):
    """A config of the `vm` sandbox. It holds no value of the host's, since Inspect logs it."""

    title: str
    """For errors."""
    root: str
    """No file may be mounted from outside this folder."""
    compose_json: str
    """As text, since Inspect hashes a config."""
    overlay: str | None = None
    """A compose file that is merged on top."""
    variables: tuple[tuple[str, str], ...] = ()
    """For the overlay. Their values are in Compose's syntax too."""
    allowed: str | None = None
    """The task's own network policy, which can only narrow the run's."""

    @classmethod
    def of(cls, document: Mapping[str, Any], **fields: Any) -> Self:
        return cls(compose_json=json.dumps(document), **fields)


def literal(text: str) -> str:
    """In Compose's syntax."""
    return text.replace("$", "$$")


def template(value: str) -> str:
    """Likewise, of a value that is plain text unless the whole of it is `${NAME}` or `${NAME:-default}`."""
    if not (found := _REFERENCE.fullmatch(value)):
        return literal(value)
    return f"${{{found[1]}?it has no default}}" if found[2] is None else f"${{{found[1]}-{literal(found[2])}}}"
