"""Where the repository and the tests' own files are."""

from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
SUPPORT = Path(__file__).parent
STORED = SUPPORT / "stored"
"""Sweep folders as earlier releases wrote them."""
