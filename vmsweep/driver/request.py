"""What the user asked for."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Request:
    task: str
    models: list[str]
    params: dict[str, Any] = field(default_factory=dict)
    axes: dict[str, list[Any]] = field(default_factory=dict)
    model_args: dict[str, Any] = field(default_factory=dict)
    model_base_url: str | None = None
    generate_args: dict[str, Any] = field(default_factory=dict)
    epochs: int | None = None
    """None: the task's own number."""
    epochs_reducer: list[str] | None = None
    limit: int | tuple[int, int] | None = None
    sample_ids: list[str] | None = None
    out: Path | None = None
    slots: int | None = None
    network: str | None = None
    build_network: str | None = None
    pass_env: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    """Each as NAME=OTHER."""
    allow_emulation: bool = False
    validate: bool = True
