"""What the user asked for."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from inspect_ai.model import ModelCost

_OWN = {"task", "params", "axes", "epochs", "limit", "sample_ids"}  # the fields that can differ between tasks


@dataclass(frozen=True)
class Request:
    task: str | list[dict[str, Any]]
    """A reference or, for several, each one's `task` with the fields that it has its own values of."""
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
    image_source: str | None = None
    allow_emulation: bool = False
    validate: bool = True
    max_connections: int | None = None
    model_patience: float | None = None
    """The minutes for which a model may have no successful call before its cells stop."""
    token_budget: int | None = None
    cost_budget: float | None = None
    prices: dict[str, ModelCost] = field(default_factory=dict)
    prices_file: str | None = None
    cluster: str | None = None
    requirements: list[str] = field(default_factory=list)
    send: list[str] = field(default_factory=list)
    send_env: list[str] = field(default_factory=list)
    keep_files: bool = True
    scorer: str | None = None
    """Of `vmsweep score`, whose request has no task."""
    scorer_args: dict[str, Any] = field(default_factory=dict)

    @property
    def rescores(self) -> bool:
        return self.task == []

    def parts(self) -> list[tuple[str, "Request"]]:
        """A request for each reference."""
        listed: list[dict[str, Any]] = [{"task": self.task}] if isinstance(self.task, str) else self.task
        return [(own["task"], self._with(own)) for own in listed]

    def overridden(self, given: dict[str, Any]) -> "Request":
        """`given` comes before both the sweep's values and each task's own."""
        parts = [part._with({name: given[name] for name in given.keys() & _OWN}) for _, part in self.parts()]
        fields = dict(given)
        fields["task"] = [{name: getattr(part, name) for name in _OWN} for part in parts]
        fields |= {name: getattr(self, name) | given.get(name, {}) for name in ("model_args", "generate_args")}
        fields["images"] = list(
            {each.partition("=")[0]: each for each in self.images + given.get("images", [])}.values()
        )
        fields["params"], fields["axes"] = {}, {}
        return replace(self, **fields)

    def _with(self, own: dict[str, Any]) -> "Request":
        """A parameter or axis takes the place of either of that name, and a limit that of sample ids."""
        fields: dict[str, Any] = {"limit": None, "sample_ids": None} if own.keys() & {"limit", "sample_ids"} else {}
        fields |= own
        names = {*own.get("params", {}), *own.get("axes", {})}
        for kind in ("params", "axes"):
            kept = {name: value for name, value in getattr(self, kind).items() if name not in names}
            fields[kind] = kept | own.get(kind, {})
        return replace(self, **fields)
