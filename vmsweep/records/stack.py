"""What a VM is to run: Compose services, their images and files, and the size that they need."""

from typing import Any

from pydantic import BaseModel

from vmsweep.records.hashing import fingerprint

BUNDLED_IMAGE = "vmsweep/python"


class Size(BaseModel, frozen=True):
    memory_mib: int
    cpus: int
    disk_gib: int


class Files(BaseModel, frozen=True):
    """Files and folders of the task, by their paths below `folder`."""

    folder: str = ""
    paths: tuple[str, ...] = ()
    digest: str = ""
    """Of their names, modes and contents."""


class Image(BaseModel, frozen=True):
    """An image, fixed by its digest."""

    name: str
    digest: str
    source: str
    """Where its bytes are, in the form that `vm_images.sources` reads."""


class Stack(BaseModel, frozen=True):
    compose: dict[str, Any]
    """With variables filled in and paths as the guest will see them. Every service names an `image`."""
    default: str
    files: Files
    size: Size
    images: dict[str, Image] = {}
    """By the names in `compose`. Empty until the stack is pinned."""

    @property
    def image_names(self) -> list[str]:
        return sorted({service["image"] for service in self.compose["services"].values()})

    @property
    def key(self) -> str:
        digests = {name: image.digest for name, image in self.images.items()}
        return fingerprint([self.compose, self.default, self.files.digest, self.size.model_dump(), digests])
