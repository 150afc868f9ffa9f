"""Stable names for values. Sweep folders store them, so the method must never change."""

import hashlib
import json


def fingerprint(value: object) -> str:
    """32 hex digits of the SHA-256 of a JSON value, with keys sorted."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:32]
