"""Give values stable names by hashing them. Sweep folders store these names, so the method must never change."""

import hashlib
import json


def fingerprint(value: object) -> str:
    """Return the first 32 hex digits of the SHA-256 of a value, written as JSON with sorted keys."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:32]
