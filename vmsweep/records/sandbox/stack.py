"""What a VM is to run: Compose services, their images and files, and the size that they need."""

from typing import Any

from pydantic import BaseModel

from vmsweep.common.hashing import fingerprint
from vmsweep.records.sandbox.image_source import ImageSource

BUNDLED_IMAGE = "vmsweep/python"
REGISTRY = "docker://"


class VmSize(BaseModel, frozen=True):
    memory_mib: int
    cpus: int
    disk_gib: int


class TaskFiles(BaseModel, frozen=True):
    """Files and folders of the task, by their paths below `folder`."""

    folder: str = ""
    paths: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    """Patterns, as in .dockerignore."""
    digest: str = ""
    """Of their names, modes and contents."""
    gone: bool = False
    """They have changed or moved since a sweep used them, so only a node's cache may have them."""


class Build(BaseModel, frozen=True):
    dockerfile: str
    """Its text."""
    context: TaskFiles
    args: dict[str, str]
    target: str | None
    bases: tuple[str, ...]
    """The images that it names."""
    network: str

    @property
    def key(self) -> str:
        return fingerprint([self.dockerfile, self.context.digest, self.args, self.target])


class Image(BaseModel, frozen=True):
    """An image, fixed by its digest. That of a built image is of the build's inputs."""

    name: str
    digest: str
    source: str
    """Where its bytes are: `vmsweep/python`, `build`, or a name with a prefix of `vm_images.sources.names`."""
    build: Build | None = None
    bases: dict[str, "Image"] = {}
    mirror: str | None = None
    """Where to ask in place of Docker Hub. A mirror gives the same bytes, so it is no part of the `source`."""

    @property
    def is_from_registry(self) -> bool:
        return self.source.startswith(REGISTRY)

    def through(self, mirror: str | None) -> "Image":
        return self.model_copy(update={"mirror": mirror}) if self.is_from_registry else self

    @property
    def origin(self) -> str:
        """Return the image's name in its registry or, if it has no registry, the kind of its source."""
        if self.is_from_registry:
            return self.source.removeprefix(REGISTRY).partition("@")[0]
        return self.source.partition(":")[0]


class Stack(BaseModel, frozen=True):
    compose: dict[str, Any]
    """With variables filled in and paths as the guest will see them. Every service names an `image`."""
    default: str
    files: TaskFiles
    size: VmSize
    networked: bool = False
    """Whether the guest offers its containers' connections to the host's filter."""
    allowed: str | None = None
    """The task's own network policy."""
    builds: dict[str, Build] = {}
    substitutes: dict[str, str] = {}
    """Where to get an image from, if not from its own name."""
    source: ImageSource = ImageSource()
    images: dict[str, Image] = {}
    """By the names in `compose`. Empty until the stack is pinned."""

    @property
    def image_names(self) -> list[str]:
        return sorted({service["image"] for service in self.compose["services"].values()})

    @property
    def is_pinned(self) -> bool:
        return all(name in self.images for name in self.image_names)

    @property
    def pulled_names(self) -> list[str]:
        """List the images that are not built here, with those that a build starts from."""
        bases = {base for build in self.builds.values() for base in build.bases}
        return sorted({*self.image_names, *bases} - self.builds.keys())

    @property
    def pinned(self) -> dict[str, Image]:
        """Return the images of `pulled_names` that have been pinned."""
        found = (each for image in self.images.values() for each in (image, *image.bases.values()))
        return {image.name: image for image in found if not image.build}

    @property
    def digests(self) -> dict[str, str]:
        """Of every image, those that a build starts from too."""
        found = {base.name: base.digest for image in self.images.values() for base in image.bases.values()}
        return found | {name: image.digest for name, image in self.images.items()}

    @property
    def key(self) -> str:
        digests = {name: build.key for name, build in self.builds.items()} | self.digests
        size = self.size.model_dump()
        own = [self.allowed] if self.allowed else []
        return fingerprint([self.compose, self.default, self.files.digest, size, self.networked, digests, *own])
