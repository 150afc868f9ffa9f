"""Locate the repository and the tests' own files."""

from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
SUPPORT = Path(__file__).parent
STORED = SUPPORT / "stored"
"""This folder holds sweep folders exactly as earlier releases wrote them."""
