"""What a worker and the driver tell each other about a model's service, and which of its answers are final."""

import re
from dataclasses import dataclass

_NO_QUOTA = re.compile(r"insufficient_quota|credit balance is too low|reached your specified API usage limit", re.I)
_BAD_KEY = "The service refused the key. Check {keys}."
_EMPTY = "The account's quota or credit is used up."
_ADVICE = {
    401: _BAD_KEY,
    402: _EMPTY,
    403: "The key may not use this model. Check {keys}, and the model's name.",
    404: "The service does not know this model. Check its name, and the base URL if you set one.",
}


@dataclass(frozen=True)
class Ask:
    """For leave to call a model. `permit` numbers a worker's requests."""

    permit: int
    job: int | None
    model: str
    most: int | None
    """The call's own `max_connections`."""


@dataclass(frozen=True)
class Throttled:
    """The service has answered 429."""

    permit: int


@dataclass(frozen=True)
class Release:
    permit: int


@dataclass(frozen=True)
class Refused:
    """The service will take no call for this model until somebody acts."""

    job: int | None
    model: str
    reason: str


def status_of(error: BaseException | None) -> int | None:
    while error is not None:
        for name in ("status_code", "code"):  # Google's client has the second
            if isinstance(status := getattr(error, name, None), int):
                return status
        error = error.__cause__ or error.__context__
    return None


def refusal(model: str, keys: list[str], error: BaseException) -> str | None:
    """Why every call would fail as this one did, or None."""
    status = status_of(error)
    # OpenAI's client has the code only in the body.
    text = " ".join(f"{each} {getattr(each, 'body', '')}" for each in (error, error.__cause__))
    advice = _ADVICE.get(status or 0)
    if status in (400, 429):
        advice = _EMPTY if _NO_QUOTA.search(text) else _BAD_KEY if "API key not valid" in text else None
    if advice is None:
        return None
    return f"The model {model} cannot be used (HTTP {status}). {advice.format(keys=' or '.join(keys) or 'it')}"
