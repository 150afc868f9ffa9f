"""Keep a sweep in S3. Its driver works in a folder, which is filled from the bucket and then copied to it."""

import contextlib
import itertools
import json
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

from vmsweep.cluster.rpc_server import folder_sync
from vmsweep.common import atomic
from vmsweep.common.aws import aws_login, s3
from vmsweep.common.aws.s3 import S3Prefix
from vmsweep.common.errors import InputError, Unavailable
from vmsweep.driver.folder import lock
from vmsweep.driver.folder.run_pointer import Outcome
from vmsweep.remote import bucket_lease
from vmsweep.remote.bucket_lease import Lease

FILE = "bucket.json"
"""Which run a folder is a copy of. Two copies of one run differ only in how far they have got."""
COPY_SECONDS = 2.0
LARGE_SHARE = 0.05  # of the time may go to the files that must be sent whole each time
LAST_TRY_SECONDS = 300.0
Note = Callable[[str], None]


def credentials() -> dict[str, str]:
    """Return this machine's AWS credentials as variables, for a head that has none of its own."""
    with s3.explain_errors("find AWS credentials"):
        found = aws_login.session().get_credentials()
        if not found:
            return {}
        if found.method == "login":
            raise InputError(
                "The keys of `aws login` last 15 minutes, and this cluster's head could not renew them, so the sweep "
                "would lose its bucket. Set AWS_PROFILE to a profile whose keys outlast the sweep, or give --out a "
                "folder. A cluster made with --aws needs no keys of yours."
            )
        keys = found.get_frozen_credentials()
    values = {"AWS_ACCESS_KEY_ID": keys.access_key, "AWS_SECRET_ACCESS_KEY": keys.secret_key}
    values |= {"AWS_SESSION_TOKEN": keys.token, "AWS_DEFAULT_REGION": aws_login.configured_region()}
    values |= {name: os.environ.get(name) for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")}
    return {name: value for name, value in values.items() if value}


def is_current(url: str, folder: Path) -> bool:
    return _latest(url) == _own(folder)


def put_aside_if_outdated(url: str, folder: Path, note: Note) -> None:
    _put_aside(folder, _latest(url), url, note)


def _latest(url: str) -> str | None:
    with s3.explain_errors(f"read {url}"):
        found = bucket_lease.read(S3Prefix(url))
    return found[0].run if found else None


def _own(folder: Path) -> str | None:
    return json.loads((folder / FILE).read_bytes())["run"] if (folder / FILE).exists() else None


def fetch(url: str, folder: Path, run: str, note: Note) -> Outcome | None:
    """After the run's head has gone. Returns how it ended, if it lived to tell."""
    put_aside_if_outdated(url, folder, note)
    with s3.explain_errors(f"read {url}"):
        _download(place := S3Prefix(url), folder, is_later=True)
        found = place.get(f"outcomes/{run}.json")
    return Outcome.model_validate_json(found[0]) if found else None


def tell_outcome(url: str, run: str, outcome: Outcome) -> None:
    with (
        contextlib.suppress(Unavailable),
        s3.explain_errors(f"write to {url}"),
    ):  # the head tells it too, while it lasts
        S3Prefix(url).put(f"outcomes/{run}.json", outcome.model_dump_json().encode())


def _put_aside(folder: Path, latest: str | None, url: str, note: Note) -> None:
    """If the sweep has gone on elsewhere, this folder's last attempts may have been made again there."""
    parts = [folder / part for part in folder_sync.PARTS if (folder / part).exists()]
    if parts and latest and latest != _own(folder):
        aside = folder / f"superseded-{datetime.now():%Y%m%d-%H%M%S}"
        aside.mkdir()
        for part in parts:
            part.rename(aside / part.name)
        note(f"{url} has had a later run than this folder knows of. The older copy is now in {aside}.")


def _download(place: S3Prefix, folder: Path, is_later: bool = False) -> dict[str, int]:
    """What the folder lacks or has less of and, if the bucket `is_later`, every file that gets rewritten."""

    def is_wanted(name: str) -> bool:
        rewritten = not folder_sync.is_immutable(name) and name not in folder_sync.GROWING
        return (is_later and rewritten) or not (folder / name).exists() or (folder / name).stat().st_size < sizes[name]

    sizes = {name: size for name, size in place.sizes().items() if folder_sync.is_sweep_file(name)}
    _in_waves(filter(is_wanted, sizes), lambda name: place.download(name, folder / name))
    return sizes


def _in_waves(names: Iterable[str], copy: Callable[[str], None]) -> None:
    with ThreadPoolExecutor(s3.PARALLEL_TRANSFERS) as threads:
        for _, wave in itertools.groupby(sorted(names, key=folder_sync.order), folder_sync.order):
            list(threads.map(copy, wave))


class _Copier:
    def __init__(self, place: S3Prefix, folder: Path, held: Lease, there: dict[str, int]) -> None:
        self._place, self._folder, self._lease, self._there = place, folder, held, there
        self._tree, self._large_due = folder_sync.SyncedFolder(folder), 0.0
        self._waiting: set[str] = set()

    def copy(self, everything: bool) -> None:
        found = self._tree.scan()
        self._waiting |= {
            name for name, size, _ in found if not (folder_sync.is_immutable(name) and self._there.get(name) == size)
        }
        large = {name for name in self._waiting if name in folder_sync.GROWING or name.startswith("logs/")}
        later = {
            name for name in self._waiting - large if folder_sync.order(name)[0] > folder_sync.PARTS.index("store")
        }
        _in_waves(self._waiting - large - later, self._one)
        if everything or time.monotonic() >= self._large_due:
            began = time.monotonic()
            _in_waves(large, self._one)
            self._large_due = time.monotonic() + max(10, (time.monotonic() - began) / LARGE_SHARE)
        _in_waves(later, self._one)

    def _one(self, name: str) -> None:
        if not self._lease.is_fresh:
            raise Unavailable(f"The lease on {self._place.url} could not be renewed.")
        with contextlib.suppress(FileNotFoundError):
            self._place.upload(name, self._folder / name)
        self._waiting.discard(name)


@contextlib.contextmanager
def keeping(url: str, folder: Path, note: Note, halt: threading.Event) -> Iterator[list[str]]:
    """Afterwards, the list has the reason if the bucket lacks something. `halt` is set if another driver takes over."""
    place, stopping, ended, problems = S3Prefix(url), threading.Event(), threading.Event(), list[str]()
    with lock.owning(folder), s3.explain_errors(f"use {url}"):
        held = _first_lease(place, note)
        _put_aside(folder, held.earlier, url, note)
        atomic.write_json(folder / FILE, {"run": held.run})

    def renew() -> None:
        while not ended.wait(bucket_lease.RENEW_SECONDS):
            with contextlib.suppress(Unavailable), s3.explain_errors("renew the lease"):
                if not held.renew():
                    problems.append(f"Another driver has taken over the sweep in {url}, so this one has stopped.")
                    halt.set()
                    return

    def keep_copying(copier: _Copier) -> None:
        failing = False
        while not stopping.wait(COPY_SECONDS):
            try:
                with s3.explain_errors(f"write to {url}"):
                    copier.copy(everything=False)
                failing = False
            except Unavailable as error:
                if not failing:
                    note(f"{error} The sweep goes on, and the copy is tried again.")
                failing = True

    (renewing := threading.Thread(target=renew, daemon=True)).start()
    try:
        with lock.owning(folder), s3.explain_errors(f"read {url}"):
            copier = _Copier(place, folder, held, _download(place, folder))
        (copying := threading.Thread(target=keep_copying, args=[copier], daemon=True)).start()
        try:
            yield problems
        finally:
            stopping.set()
            copying.join()
            problems += [] if problems else _last_copy(copier, url)
    finally:
        ended.set()
        renewing.join()
        with contextlib.suppress(Unavailable), s3.explain_errors("give up the lease"):
            held.renew(held=False)


def _first_lease(place: S3Prefix, note: Note) -> Lease:
    """A role that has just been given access takes some seconds to have it."""
    patiently = s3.retry_on("AccessDenied", seconds=30)
    if not patiently(bucket_lease.read, place) and (sizes := place.sizes()) and "manifest.json" not in sizes:
        for name in filter(folder_sync.is_sweep_file, sizes.keys() - {FILE}):
            raise InputError(f"{place.url} is not a sweep, yet holds {name}. Use another --out.")
    return Lease(place, note)


def _last_copy(copier: _Copier, url: str) -> list[str]:
    deadline = time.monotonic() + LAST_TRY_SECONDS
    while True:
        try:
            with s3.explain_errors(f"write to {url}"):
                copier.copy(everything=True)
            return []
        except Unavailable as error:
            if time.monotonic() > deadline:
                return [f"{error} The local folder has it all, and the same command copies the rest."]
            time.sleep(COPY_SECONDS)


@contextlib.contextmanager
def glancing(url: str) -> Iterator[tuple[Path, Callable[[Path], bool]]]:
    """For `vmsweep status`: a folder, and a function that puts the small files in it and says if there is a driver."""
    place = S3Prefix(url)

    def refresh(folder: Path) -> bool:
        with s3.explain_errors(f"read {url}"):
            found = bucket_lease.read(place)
            for name in ("manifest.json", "results.json", "status.json"):
                if data := place.get(name):
                    (folder / name).write_bytes(data[0])
            running = bool(found and found[0].held and place.age(bucket_lease.FILE) < bucket_lease.STALE_SECONDS)
        if not running and not (folder / "manifest.json").exists():
            raise InputError(f"{url} is not a sweep: it has no manifest.json.")
        return running

    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder), refresh
