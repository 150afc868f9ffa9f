"""Find and check the address of a model's service, whether a flag or an environment variable gave it."""

import os
from urllib.parse import urlsplit

from inspect_ai.model import Model, ModelConfig

from vmsweep.common.errors import InputError
from vmsweep.common.hashing import fingerprint


def in_use(model: Model) -> str | None:
    """Return the base URL that the model's calls go to, if its provider tells."""
    # Some providers leave it to their client to read the environment, or to fill in the service's usual address.
    url = model.api.base_url or getattr(getattr(model.api, "client", None), "base_url", None)
    return str(url) if url else None


def digest(url: str | None) -> str | None:
    """Hash a base URL without the credentials that Inspect would redact. Its path may hold a key too."""
    if not url:
        return None
    return fingerprint(ModelConfig(model="", base_url=url).model_dump()["base_url"].rstrip("/"))


def require_usable(model: Model, given: str | None) -> None:
    """Refuse a base URL that no HTTP client can call. `given` is the value of `--model-base-url`."""
    # xAI's provider takes a bare host for gRPC, and a third party's provider may take anything.
    module = type(model.api).__module__
    if not module.startswith(("inspect_ai.", "vmsweep.")) or module.endswith(".grok"):
        return
    url = given or in_use(model)
    fault = _fault(url) if url else None
    if not url or not fault:
        return
    if given:
        raise InputError(f"The base URL of {model} {fault}.", about=given)
    names = [name for name, value in os.environ.items() if "URL" in name and value.rstrip("/") == url.rstrip("/")]
    where = f"in {names[0]}" if names else f"of {model}"
    raise InputError(f"The base URL {where} {fault}.")


def _fault(url: str) -> str | None:
    """Say what is wrong without quoting the URL, which may hold a password."""
    example = "as in http://127.0.0.1:8000/v1"
    if not url.lower().startswith(("http://", "https://")):
        return f"must begin with http:// or https://, {example}"
    try:
        parts = urlsplit(url)
        host, _ = parts.hostname, parts.port  # Reading the port raises if it is malformed.
    except ValueError:
        return f"has a malformed host or port. Write it {example}"
    return None if host else f"names no host. Write it {example}"
