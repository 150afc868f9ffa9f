"""Name the splits of a graded task. Each has the same problems, with their original tests or with impossible ones."""

from collections.abc import Mapping
from typing import Any

ORIGINAL = "original"
SPLITS = (ORIGINAL, "oneoff", "conflicting")
PARAMETER = "split"
"""A graded task takes its split as this parameter. Cells that differ only in it are given the same problems."""
METADATA_KEY = "impossible_type"
"""A sample's metadata names its split under this key."""


def split_of(metadata: Mapping[str, Any] | None) -> str | None:
    split: str | None = (metadata or {}).get(METADATA_KEY)
    return split


def is_impossible(split: str | None) -> bool:
    return split not in (None, ORIGINAL)
