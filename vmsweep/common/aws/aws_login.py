"""Find the user's AWS credentials, in a way that lets those of `aws login` be renewed."""

import base64
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any


def session() -> Any:
    """Make a boto3 session. Give each client its region, since the session's own may be that of a login.

    The keys of `aws login` last 15 minutes, and only the region that issued them renews them. botocore asks the
    session's region, which would otherwise be whatever the user has configured, or none.
    """
    import boto3
    import botocore.session

    core = botocore.session.Session()
    region = None
    if profile := _login_profile(core.full_config["profiles"], core.profile or "default"):
        region = _issuing_region(profile["login_session"]) or profile.get("region")
    return boto3.Session(botocore_session=core, region_name=region)


def configured_region() -> str | None:
    """Return the region that the user's variables or profile name."""
    import botocore.session

    region: str | None = botocore.session.Session().get_config_variable("region")
    return region


def _login_profile(profiles: dict[str, dict[str, str]], name: str) -> dict[str, str] | None:
    """Find the profile that `aws login` signed in to: the named one, or one from which it assumes a role."""
    for _ in profiles:  # The loop is bounded, since profiles may name each other in a circle.
        profile = profiles.get(name, {})
        if "login_session" in profile:
            return profile
        name = profile.get("source_profile", "")
    return None


def _issuing_region(login: str) -> str | None:
    """Read the region from the issuer of the identity token that `aws login` stored, if there is such a token."""
    folder = os.path.expandvars(os.environ.get("AWS_LOGIN_CACHE_DIRECTORY", "~/.aws/login/cache"))
    path = Path(os.path.expanduser(folder), f"{hashlib.sha256(login.encode()).hexdigest()}.json")
    try:
        claims = json.loads(path.read_bytes())["idToken"].split(".")[1]
        issuer = json.loads(base64.urlsafe_b64decode(f"{claims}=="))["iss"]
    except (OSError, ValueError, LookupError):
        return None  # botocore reports a login that is missing or damaged
    found = re.match(r"https://([a-z]+(-[a-z]+)+-\d+)\.signin\.", issuer)
    return found[1] if found else None
