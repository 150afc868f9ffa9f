"""Parse the setting `--image-source`, which chooses where whole families of images come from."""

import os
import re
from typing import Literal, get_args

from pydantic import BaseModel

from vmsweep.common.errors import InputError

VARIABLE = "VMSWEEP_IMAGE_SOURCE"
EPOCH_PREFIX = "ghcr.io/epoch-research/swe-bench.eval.x86_64."
_OFFICIAL = re.compile(r"(?:(?:index\.)?docker\.io/)?swebench/sweb\.eval\.x86_64\.([a-z0-9._-]+)(?::latest)?")
_MIRROR = re.compile(
    r"(localhost(:\d+)?|[\w-]+(\.[\w-]+)+(:\d+)?|[\w-]+:\d+|\[[0-9a-fA-F:]+\](:\d+)?)(/[a-z0-9][a-z0-9._-]*)*", re.ASCII
)

SweBuilds = Literal["epoch", "official"]


class ImageSource(BaseModel, frozen=True):
    swe: SweBuilds = "official"
    """This says whose builds of SWE-bench's images are used."""
    is_chosen: bool = False
    """The user named those builds. Otherwise, a sweep that has begun keeps to the builds that it began with."""
    mirror: str | None = None
    """This registry, which may include a path, is asked in place of Docker Hub."""

    @staticmethod
    def parse(given: str | None) -> "ImageSource":
        """Read the flag's value or, if there is none, the environment's."""
        text = os.environ.get(VARIABLE) if given is None else given
        where = VARIABLE if given is None else "--image-source"
        if not text and given is None:
            return ImageSource()
        words = [word.strip() for word in (text or "").split(",")]
        builds = [word for word in words if word in get_args(SweBuilds)]
        mirrors = [word.removeprefix("https://").rstrip("/") for word in words if word not in builds]
        if len(builds) > 1 or len(mirrors) > 1 or not all(map(_MIRROR.fullmatch, mirrors)):
            hint = ""
            if any(word.startswith("http://") for word in words):
                hint = " Leave out http://, and name a mirror that has no TLS in VMSWEEP_INSECURE_REGISTRIES."
            raise InputError(
                f"{where} is {text!r}. Give epoch, official, or a mirror of Docker Hub such as mirror.example/hub. "
                f"To combine builds with a mirror, write epoch,mirror.example/hub.{hint}",
                about="image_source",
            )
        return ImageSource(
            swe="epoch" if builds == ["epoch"] else "official",
            is_chosen=bool(builds),
            mirror=mirrors[0] if mirrors else None,
        )

    def preferring(self, builds: SweBuilds) -> "ImageSource":
        """Apply a task's own default. It holds only if the user has named neither builds nor a mirror."""
        return self if self.is_chosen or self.mirror else self.model_copy(update={"swe": builds})


def epochs_build(name: str) -> str | None:
    """Return the name of Epoch AI's build of an official SWE-bench image, or None for any other image."""
    found = _OFFICIAL.fullmatch(name)
    return f"{EPOCH_PREFIX}{found[1].replace('_1776_', '__')}:latest" if found else None
