"""Run a request wherever it asks to be run."""

import contextlib
import dataclasses
import os
import pickle
import platform
import secrets
import shlex
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from vmsweep.cluster import head_access, registry
from vmsweep.cluster.aws import iam_policy
from vmsweep.cluster.ray_runtime import attached, local
from vmsweep.cluster.transport import upload
from vmsweep.cluster.transport.rpc_client import RpcClient
from vmsweep.common.errors import InputError
from vmsweep.common.hashing import fingerprint
from vmsweep.driver.folder import default_folder, lock, manifest
from vmsweep.driver.operations import validate_rows
from vmsweep.driver.plan.cells import Plan
from vmsweep.driver.plan.identity import as_json
from vmsweep.driver.progress import Watcher
from vmsweep.driver.settings.request import Request
from vmsweep.remote import buckets, bundle, environment, follow_run, local_copy, orders, run_pointer, same_data
from vmsweep.remote.follow_run import Link
from vmsweep.remote.run_pointer import Outcome, Pointer
from vmsweep.vm_images.sources import logins


class Detached(Exception):
    """The user left a sweep running on its cluster."""

    def __init__(self, folder: Path) -> None:
        path = shlex.quote(str(folder))
        super().__init__(
            "The sweep goes on, on its cluster.\n"
            f"  To look:  vmsweep status {path}\n  To watch: vmsweep attach {path}\n  To stop:  vmsweep cancel {path}"
        )


@dataclass(frozen=True)
class Planned:
    request: Request
    validate: orders.Validate | None
    plan: Plan
    loaded: set[str]
    folder: Path
    bucket: str | None


def plan(
    request: Request, validate: orders.Validate | None = None, note: Callable[[str], None] = lambda text: None
) -> Planned:
    if request.out:
        run_pointer.locate(request.out)
    if request.cluster is not None and not head_access.is_address(request.cluster):
        registry.load(request.cluster)
    before = set(sys.modules)
    made = orders.plan(request, local_copy.up_to_date(request.out, note) if request.out and request.rescores else None)
    path = validate_rows.place(request, made) if validate else request.out or default_folder.choose(made)
    if not (validate or request.out):
        made = dataclasses.replace(made, notes=tuple(default_folder.notes(made, path)))
    return Planned(request, validate, made, sys.modules.keys() - before, *run_pointer.locate(path))


def run(planned: Planned, watcher: Watcher, detach: bool = False) -> Outcome | None:
    """None if it was to detach, and has."""
    request, folder = planned.request, planned.folder
    asked = fingerprint(as_json([dataclasses.asdict(request), planned.validate]))
    if (pointer := run_pointer.pointer(folder)) and pointer.pending:
        with contextlib.closing(Link(folder, pointer, None)) as earlier:
            running = earlier.refresh()
        if running and pointer.request != asked:
            raise InputError(
                f"The sweep in {folder} is running on {pointer.cluster}, with other settings. "
                f"Wait for it, or run: vmsweep cancel {shlex.quote(str(folder))}"
            )
        if running:
            watcher.note(f"The sweep is already running on {pointer.cluster}.")
            return follow(folder, Link(folder, pointer, watcher), detach)
    for text in planned.plan.notes:
        watcher.note(text)
    if request.cluster is None:
        if pointer:
            pointer.model_copy(update={"outcome": None}).save(folder)
        cluster = attached.ray if attached.exists() else local.local_ray
        return orders.carry_out(request, planned.plan, planned.validate, folder, planned.bucket, cluster, watcher)

    if not (planned.validate or planned.bucket or request.rescores):
        planned = dataclasses.replace(planned, plan=manifest.Manifest(folder, planned.plan).plan)
    packed, keys = bundle.pack(request, planned.plan, planned.loaded), environment.needed(request, planned.plan)
    with head_access.reach(request.cluster) as head:
        pointer = _submit(planned, packed, keys, head, asked, watcher)
        return follow(folder, Link(folder, pointer, watcher, head.desk), detach)


def what_is_sent(planned: Planned) -> str:
    packed = bundle.pack(planned.request, planned.plan, planned.loaded)
    return _listed(packed, environment.needed(planned.request, planned.plan))


def _listed(packed: bundle.Packed, keys: dict[str, str]) -> str:
    names = [name for name in keys if not name.startswith("VMSWEEP_")]
    names += [f"your login to {host}" for host in logins.hosts_in(keys)]
    return f"vmsweep, {packed.summary}, and {', '.join(names) or 'no key'}"


def follow(folder: Path, link: Link, detach: bool = False) -> Outcome | None:
    """Even to detach, it waits until episodes begin: so a wrong key is told before the user has gone."""
    with contextlib.closing(link):
        try:
            while link.refresh() and not (detach and link.begun):
                time.sleep(follow_run.POLL_SECONDS)
        except KeyboardInterrupt:
            raise Detached(folder) from None
    if (outcome := link.outcome) and outcome.error:
        if os.listdir(folder) == [run_pointer.FILE]:
            (folder / run_pointer.FILE).unlink()
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise InputError(outcome.error, outcome.about)
    return outcome


def _submit(
    planned: Planned, packed: bundle.Packed, keys: dict[str, str], head: head_access.Head, asked: str, watcher: Watcher
) -> Pointer:
    name, folder, bucket, aws = (
        str(planned.request.cluster),
        planned.folder,
        planned.bucket,
        head.cluster and head.cluster.aws,
    )
    python, desk = head.python(), head.desk
    desk.call("runs.expect")
    own_keys = buckets.credentials() if bucket and not aws and not head.address else {}
    watcher.note(f"Sending to {name}: {_listed(packed, keys | own_keys)}")
    python = upload.deliver(desk, packed.kit, packed.sources.__getitem__, python)
    if bucket:
        buckets.put_aside_if_outdated(bucket, folder, watcher.note)
    with lock.owning(folder):
        earlier = run_pointer.pointer(folder)
        if earlier and earlier.pending:
            raise InputError(f"Another vmsweep has just started the sweep in {folder}.")
        pointer = Pointer(
            cluster=name, identity=str(head_access.identity(name)), run=secrets.token_hex(8), request=asked
        )
        if head.cluster and aws:  # its head is not there for ever
            if not bucket and earlier and earlier.identity == pointer.identity and earlier.bucket:
                bucket = earlier.bucket if buckets.is_current(earlier.bucket, folder) else None
            bucket = bucket or iam_policy.results(head.cluster, folder.absolute().name, pointer.run)
            iam_policy.allow_results(head.cluster, bucket)
        pointer.bucket = bucket
        _hand_over(desk, folder, pointer, earlier)
        order = orders.Order(
            packed.request,
            planned.validate,
            same_data.outline(planned.plan),
            packed.kit,
            os.getcwd(),
            bucket,
            head.address,
            head.cluster is not None,
        )
        about = {"cluster": pointer.identity, "client": platform.node(), "folder": str(folder.absolute())}
        given = {"all": keys | {"VMSWEEP_IMAGES": packed.images}, "driver": own_keys}
        pointer.pending = True
        pointer.save(folder)
        desk.call("runs.submit", pointer.run, python, pickle.dumps(order), given, about, head.dashboard)
    return pointer


def _hand_over(desk: RpcClient, folder: Path, pointer: Pointer, earlier: Pointer | None) -> None:
    desk.call("runs.begin", pointer.run, earlier.run if earlier and earlier.identity == pointer.identity else None)
    pointer.save(folder)
    follow_run.mirror(*follow_run.sides(folder, desk, pointer.run))
