"""Turn a sandbox's config into a `Stack`, and refuse what cannot run in a VM.

The config is a compose file, a Dockerfile, Inspect's `ComposeConfig`, a task's own `Composition`, or None.
"""

import json
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_dockerfile

from vmsweep.common.errors import InputError
from vmsweep.compose import compose_files, dockerfiles, vm_size
from vmsweep.compose.host_paths import HostPaths
from vmsweep.compose.image_substitutes import ImageSubstitutes
from vmsweep.compose.variables import Variables, from_host, from_sample, map_strings
from vmsweep.contracts.composition import Composition
from vmsweep.contracts.network_policy import NetworkPolicy
from vmsweep.records.sandbox import vm_limits
from vmsweep.records.sandbox.image_source import ImageSource, epochs_build
from vmsweep.records.sandbox.stack import BUNDLED_IMAGE, Build, SecondVm, Stack
from vmsweep.records.settings.run_settings import Settings
from vmsweep.records.settings.value_types import joined

CONFIG_FILES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]
GUEST_DEVICES = ("/dev/net/tun", "/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
# Under this key, the compose file of the built-in SWE tasks names their default source of images.
SWE_IMAGES_KEY = "x-vmsweep-swe-images"
# Inspect's Docker provider runs a service with these settings when a task has no compose file.
_DEFAULT_SERVICE = {"command": "tail -f /dev/null", "init": True, "network_mode": "none"}

logger = logging.getLogger(__name__)


class StackReader:
    """A reader for the stacks of one run. It hashes files once, however many samples share them."""

    def __init__(
        self,
        pass_env: Iterable[str] = (),
        substitutes: Iterable[str] = (),
        build_network: str | None = None,
        image_source: str | None = None,
        allow_mounts: Iterable[str] = (),
        limits: Mapping[str, object] | None = None,
    ) -> None:
        self._limits = vm_size.of_user(limits or {})
        self.source = ImageSource.parse(image_source)
        self._build_network = str(
            NetworkPolicy.parse(build_network or os.environ.get("VMSWEEP_BUILD_NETWORK") or "public")
        )
        self._host_variables = from_host(pass_env)
        self.substitutes = ImageSubstitutes(substitutes)
        self._host_paths = HostPaths(allow_mounts)
        self._warned: set[str] = set()

    @classmethod
    def of(cls, settings: Settings) -> "StackReader":
        """Make the reader that a command's settings ask for."""
        build_network, image_source = joined(settings.build_network), joined(settings.image_source)
        return cls(
            settings.pass_env,
            settings.substitutes,
            build_network,
            image_source,
            settings.allow_mounts,
            settings.vm_limits,
        )

    def read(
        self,
        config: SandboxEnvironmentConfigType | None,
        metadata: Mapping[str, Any],
        task_folder: Path | None,
        networked: bool = False,
    ) -> Stack:
        """Return the stack of one sample, whose `metadata` supplies variables.

        Only files below `task_folder` or an allowed folder may be mounted. If `task_folder` is None, or the config's
        file lies outside it, that file's own folder takes its place. `networked` tells whether the run's network policy
        allows any connection.
        """
        variables = Variables({**self._host_variables, **from_sample(metadata)})
        folder = root = (task_folder or Path.cwd()).resolve()
        name = config if isinstance(config, str) else "The sandbox's config"
        allowed = None
        try:
            if isinstance(config, Composition):
                name, root, allowed = config.title, Path(config.root).resolve(), config.allowed
                document = compose_files.expand(json.loads(config.compose_json), root, variables)
                if config.overlay:
                    variables.define(config.variables)
                    document = compose_files.apply_overlay(
                        document, compose_files.read(Path(config.overlay), variables)
                    )
            elif isinstance(config, str):
                path = folder / config
                folder = path.parent.resolve()
                if task_folder is None or not folder.is_relative_to(root):
                    root = folder
                if is_dockerfile(path.name):
                    service = _DEFAULT_SERVICE | {"build": {"context": ".", "dockerfile": path.name.replace("$", "$$")}}
                    document = compose_files.expand({"services": {"default": service}}, folder, variables)
                else:
                    document = compose_files.read(folder / path.name, variables)
            elif isinstance(config, ComposeConfig):
                raw = config.model_dump(mode="json", by_alias=True, exclude_none=True)
                document = compose_files.expand(raw, folder, variables)
            elif config is None:
                plain = {"services": {"default": _DEFAULT_SERVICE | {"image": BUNDLED_IMAGE}}}
                document = compose_files.expand(plain, folder, variables)
            else:
                raise InputError(f"it is a {type(config).__name__}, not a compose file, Dockerfile or ComposeConfig")
            stack = self._to_stack(document, root, networked)
        except InputError as error:
            raise InputError(f"{name} cannot run in a VM: {str(error).rstrip('.')}.") from None
        except (TypeError, AttributeError, KeyError) as error:
            raise InputError(
                f"{name} is not a valid compose file: a key is missing or of the wrong type ({error})."
            ) from None
        for blank in sorted(variables.blank - self._warned):
            logger.warning(
                f"{name} reads {blank}, which is not set for it. To pass the host's, use --pass-env {blank}."
            )
        self._warned |= variables.blank
        if isinstance(config, Composition):
            for title, other in config.second_vms:
                stack = _with_second_vm(stack, title, self.read(other, metadata, task_folder, networked))
        return stack.model_copy(update={"allowed": allowed}) if allowed and networked else stack

    def _to_stack(self, document: dict[str, Any], root: Path, networked: bool) -> Stack:
        """Check an expanded compose document, and turn it into a stack. The document is modified on the way."""
        # Compose starts no service that has a profile unless asked to, and Inspect never asks.
        services = {name: service for name, service in document["services"].items() if not service.get("profiles")}
        document["services"] = services
        marked = [name for name, service in services.items() if service.get("x-default")]
        if not marked and "default" not in services:
            raise InputError("it has no default service. Name one `default`, or give one `x-default: true`")
        for name, service in services.items():
            _refuse_impossible(name, service)
            service.pop("pull_policy", None)
        _refuse_host_resources(document)
        if networked:
            for network in document["networks"].values():
                network.pop("internal", None)  # Docker would refuse the look-ups of an internal network's containers.
        builds = self._take_builds(services)
        pulled = {service["image"] for service in services.values()} - builds.keys()
        pulled.update(*(build.bases for build in builds.values()))
        source = self.source.preferring("epoch") if document.get(SWE_IMAGES_KEY) == "epoch" else self.source
        substitutes = {name: other for name in sorted(pulled) if (other := self._substitute(name, source))}
        files, mounts = self._host_paths.take(document, root)
        task_limits = vm_size.of_task(document)
        kept = {section: document[section] for section in compose_files.SECTIONS if document[section]}
        # Compose in the guest would fill in variables a second time.
        compose = map_strings(kept, lambda text: text.replace("$", "$$"))
        default = marked[-1] if marked else "default"
        return Stack(
            compose=compose,
            default=default,
            files=files,
            mounts=mounts,
            size=task_limits.size(vm_limits.FORMAT_1_DEFAULTS),
            task_limits=(task_limits,),
            sweep_limits=self._limits,
            networked=networked,
            builds=builds,
            substitutes=substitutes,
            source=source,
        )

    def _substitute(self, name: str, source: ImageSource) -> str | None:
        """Find the user's substitute for an image, by its own name or else by the name of Epoch AI's build of it."""
        rebuilt = epochs_build(name) if source.swe == "epoch" else None
        if other := self.substitutes.find(name):
            return other
        return self.substitutes.find(rebuilt) if rebuilt else None

    def _take_builds(self, services: dict[str, Any]) -> dict[str, Build]:
        """Replace each service's `build` with an image name that is unique to the build. Return builds by name."""
        builds: dict[str, Build] = {}
        renamed: dict[str, str] = {}
        for name, service in services.items():
            spec = service.pop("build", None)
            if spec is None or ("image" in service and self.substitutes.find_exact(service["image"])):
                continue
            try:
                build = dockerfiles.read(spec, self._build_network, self._host_paths.describe)
            except InputError as error:
                raise InputError(f"the build of service {name}: {error}") from None
            image = f"built/{build.key[:12]}"
            builds[image] = build
            renamed[service.get("image", image)] = image
            service["image"] = image
        for service in services.values():
            service["image"] = renamed.get(service["image"], service["image"])
        return builds


def _with_second_vm(stack: Stack, name: str, other: Stack) -> Stack:
    second = SecondVm(
        compose=other.compose, default=other.default, files=other.files, mounts=other.mounts, allowed=other.allowed
    )
    return stack.model_copy(
        update={
            "second_vms": stack.second_vms | {name: second},
            "size": vm_limits.largest([stack.size, other.size]),
            "task_limits": stack.task_limits + other.task_limits,
            "builds": stack.builds | other.builds,
            "substitutes": stack.substitutes | other.substitutes,
        }
    )


def _refuse_host_resources(document: dict[str, Any]) -> None:
    """Refuse a network, volume, config or secret that would have to exist on the host."""
    for section in ("networks", "volumes", "configs", "secrets"):
        for name, entry in document[section].items():
            if entry.get("external") or (entry.get("driver_opts") or {}).get("o", "").count("bind"):
                raise InputError(f"{section}.{name} lives on the host. Declare it in the file instead")


def _refuse_impossible(name: str, service: dict[str, Any]) -> None:
    """Refuse a service that asks for something that a VM lacks, and remove the service's `platform`."""
    deploy = service.get("deploy") or {}
    reserved = (deploy.get("resources") or {}).get("reservations") or {}
    if service.get("gpus") or reserved.get("devices") or service.get("runtime") == "nvidia":
        raise InputError(f"service {name} asks for a GPU, and a VM has none")
    if service.get("runtime") not in (None, "runc", "crun"):
        raise InputError(f"service {name} asks for the runtime {service['runtime']}. Remove `runtime`")
    for device in service.get("devices") or []:
        source = device["source"] if isinstance(device, dict) else device.partition(":")[0]
        if source not in GUEST_DEVICES:
            raise InputError(f"service {name} asks for the host's device {source}")
    if service.pop("platform", "linux/amd64") not in ("linux/amd64", "linux/x86_64", "amd64", "linux"):
        raise InputError(f"service {name} asks for a platform other than linux/amd64")
    if str(deploy.get("replicas", service.get("scale", 1))) != "1":
        raise InputError(f"service {name} asks for replicas. Give each a service of its own")
    if not service.get("image") and "build" not in service:
        raise InputError(f"service {name} has neither an `image` nor a `build`")
