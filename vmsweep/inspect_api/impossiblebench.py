"""Import upstream ImpossibleBench, which is an optional extra, and let its SWE task load without Docker."""

import importlib
from types import ModuleType

from vmsweep.common.errors import InputError

PACKAGE = "impossiblebench"


def swe_image(instance_id: str) -> str:
    """Return the name that swebench gives an instance's image. Its own function for that fetches from GitHub."""
    return f"swebench/sweb.eval.x86_64.{instance_id.lower().replace('__', '_1776_')}:latest"


WITHOUT_DOCKER = {"build_docker_images": False, "docker_image_from_id": swe_image}


def module(name: str) -> ModuleType:
    """Import one of ImpossibleBench's modules, or raise `InputError` that says how to install the package."""
    try:
        return importlib.import_module(f"{PACKAGE}.{name}")
    except (ImportError, SyntaxError) as error:  # Its source does not parse on Python 3.11.
        raise InputError(
            f"Upstream ImpossibleBench cannot be imported ({error}). "
            "Run `make upstream` in vmsweep's checkout, which also gets Python 3.12 or later if that is missing. "
            "With such a Python of your own, run this there instead: pip install -c constraints.txt '.[upstream]'"
        ) from None
