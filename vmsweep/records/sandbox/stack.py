"""Describe what a VM is to run: Compose services, their images and files, and the size that they need."""

from typing import Any, Literal

from pydantic import BaseModel

from vmsweep.common.hashing import fingerprint
from vmsweep.records.sandbox import vm_limits
from vmsweep.records.sandbox.image_source import ImageSource
from vmsweep.records.sandbox.vm_limits import Resource, SweepLimits, TaskLimits, VmSize

BUNDLED_IMAGE = "vmsweep/python"
REGISTRY = "docker://"
GUEST_MOUNTS = "/scratch/mounts"
MOUNT_NAME = "data"
"""In the guest, the file or folder of a stack's Nth mount is at GUEST_MOUNTS/N/MOUNT_NAME."""

AcceleratorName = Literal["kvm", "emulation"]


class TaskFiles(BaseModel, frozen=True):
    """This names some of a task's files and folders, by their paths below `folder`."""

    folder: str = ""
    paths: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    """Files that match these patterns are left out. The syntax is that of .dockerignore."""
    digest: str = ""
    """The digest covers the files' names, modes and contents."""
    gone: bool = False
    """The files have changed or moved since a sweep used them, so only a node's cache may have them."""


class HostMount(BaseModel, frozen=True):
    """This names a file or folder of the host that a VM reads from a disk, so that it is never copied into the VM."""

    path: str
    digest: str = ""
    """The digest covers the files' names, modes and contents. A folder with no files has no digest and no disk."""
    files: int = 0
    writable: bool = False
    """The guest lays a writable layer over the disk."""
    gone: bool = False
    """The files have changed or moved since a sweep used them, so only a node's cache may have them."""


class Build(BaseModel, frozen=True):
    """This holds the inputs from which an image is built."""

    dockerfile: str
    """This is the Dockerfile's text, and not its path."""
    context: TaskFiles
    args: dict[str, str]
    target: str | None
    bases: tuple[str, ...]
    """The Dockerfile names these images."""
    network: str

    @property
    def key(self) -> str:
        return fingerprint([self.dockerfile, self.context.digest, self.args, self.target])


class Image(BaseModel, frozen=True):
    """An image is pinned by its digest. The digest of a built image is a hash of the build's inputs."""

    name: str
    digest: str
    source: str
    """The bytes come from `vmsweep/python`, `build`, or a name with a prefix of `vm_images.sources.names`."""
    build: Build | None = None
    bases: dict[str, "Image"] = {}
    mirror: str | None = None
    """This registry is asked in place of Docker Hub. A mirror gives the same bytes, so it is no part of `source`."""

    @property
    def is_from_registry(self) -> bool:
        return self.source.startswith(REGISTRY)

    def with_mirror(self, mirror: str | None) -> "Image":
        """Return the image with its mirror set. An image that comes from no registry is returned unchanged."""
        return self.model_copy(update={"mirror": mirror}) if self.is_from_registry else self

    @property
    def origin(self) -> str:
        """Return the image's name in its registry or, if it has no registry, the kind of its source."""
        if self.is_from_registry:
            return self.source.removeprefix(REGISTRY).partition("@")[0]
        return self.source.partition(":")[0]


class SecondVm(BaseModel, frozen=True):
    """A task may start these other services in a further VM, as for a verifier. `Stack` explains the fields."""

    compose: dict[str, Any]
    default: str
    files: TaskFiles
    mounts: tuple[HostMount, ...] = ()
    allowed: str | None = None


class Stack(BaseModel, frozen=True):
    """A stack is everything that a sample's VM runs. To pin a stack is to fix each of its images by a digest."""

    compose: dict[str, Any]
    """This Compose document has its variables filled in, and the guest's paths. Every service names an `image`."""
    default: str
    """Commands run in this service unless they ask for another."""
    files: TaskFiles
    mounts: tuple[HostMount, ...] = ()
    size: VmSize
    """This size is part of the stack's key, so it takes no account of `sweep_limits`. A VM gets `vm_size`."""
    task_limits: tuple[TaskLimits, ...] = ()
    """This has the limits of the stack's own VM, and then of each second VM. It is empty in a folder of format 1."""
    sweep_limits: SweepLimits = SweepLimits()
    networked: bool = False
    """The guest passes its containers' connections to the host's network filter."""
    allowed: str | None = None
    """If the task has a network policy of its own, this holds it."""
    builds: dict[str, Build] = {}
    substitutes: dict[str, str] = {}
    """This maps an image's name to the image or archive that is used in its place."""
    source: ImageSource = ImageSource()
    images: dict[str, Image] = {}
    """This maps each image's name in `compose` to the pinned image. It is empty until the stack is pinned."""
    second_vms: dict[str, SecondVm] = {}
    """These share the stack's size, and their images are pinned with its own."""
    has_tools: bool = False
    """The snapshot has Inspect's sandbox tools running in the default service."""

    def vm_size(self, cores: int | None = None) -> VmSize:
        """Return the size of the stack's VMs. On a node with these `cores`, the default number of CPUs is no higher."""
        limits = self.sweep_limits
        amounts = dict(limits.defaults)
        if cores:
            amounts["cpus"] = min(amounts["cpus"], cores)
        size = vm_limits.largest([each.size(amounts | limits.chosen) for each in self.task_limits] or [self.size])
        if limits.defaults == vm_limits.FORMAT_1_DEFAULTS:
            return size
        # The guest's kernel takes a share of a large memory for its own tables, which the services must not lose.
        return size.model_copy(update={"memory_mib": size.memory_mib + size.memory_mib // 8192 * 256})

    @property
    def processes(self) -> int:
        """Return how many processes the services of one VM may have together."""
        amounts = [self.sweep_limits.amounts | each.shared for each in self.task_limits] or [self.sweep_limits.amounts]
        return max(each["processes"] for each in amounts)

    def has_default_limit(self, resource: Resource) -> bool:
        """Tell whether the VM's limit on this resource was set by neither the task nor the user."""
        return resource not in self.sweep_limits.chosen and any(each.leaves_open(resource) for each in self.task_limits)

    @property
    def image_names(self) -> list[str]:
        documents = [self.compose, *(each.compose for each in self.second_vms.values())]
        return sorted({service["image"] for document in documents for service in document["services"].values()})

    @property
    def all_files(self) -> list[TaskFiles]:
        """List every set of the host's files that the stack's VMs and builds need."""
        contexts = [build.context for build in self.builds.values()]
        return [self.files, *(each.files for each in self.second_vms.values()), *contexts]

    @property
    def all_mounts(self) -> list[HostMount]:
        return [*self.mounts, *(mount for each in self.second_vms.values() for mount in each.mounts)]

    def of_one_vm(self, second: str | None = None) -> "Stack":
        """Return just what the sample's own VM runs, or what the named second VM runs. Neither gets the other's."""
        if not self.second_vms:
            return self
        fields = dict(self.second_vms[second]) | {"has_tools": False} if second else {}
        alone = self.model_copy(update=fields | {"second_vms": {}})
        builds = {name: build for name, build in self.builds.items() if name in alone.image_names}
        images = {name: image for name, image in self.images.items() if name in alone.image_names}
        return alone.model_copy(update={"builds": builds, "images": images})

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
        """Return the digest of every image by its name, including the images that a build starts from."""
        found = {base.name: base.digest for image in self.images.values() for base in image.bases.values()}
        return found | {name: image.digest for name, image in self.images.items()}

    @property
    def key_in_rows(self) -> str:
        """Return the key that a row's hash covers.

        Every sandbox of format 1 had the same limits. A task that now sets exactly those keeps its rows' hashes.
        """
        if [each.shared for each in self.task_limits] == [vm_limits.FORMAT_1_DEFAULTS]:
            return self.model_copy(update={"task_limits": ()}).key
        return self.key

    @property
    def key(self) -> str:
        """Return the hash that identifies the stack. Pinning the stack changes its key."""
        digests = {name: build.key for name, build in self.builds.items()} | self.digests
        size = self.size.model_dump()
        # Each later part counts only if the stack has it, so that the keys in stored sweeps stay as they were.
        later: list[Any] = [self.allowed] if self.allowed else []
        later += [[name, each.compose, each.files.digest, each.allowed] for name, each in self.second_vms.items()]
        if self.all_mounts:
            later.append({"mounts": [mount.digest for mount in self.all_mounts]})
        if self.has_tools:
            later.append({"tools": True})
        # The size already shows a disk that the task sets, and stored sweeps have keys with no more than that.
        shared = [each.shared for each in self.task_limits]
        if any(each.keys() - {"disk"} for each in shared):
            later.append({"limits": shared})
        return fingerprint([self.compose, self.default, self.files.digest, size, self.networked, digests, *later])
