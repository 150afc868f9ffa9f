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
from vmsweep.driver.folder.run_pointer import RunOutcome
from vmsweep.remote import bucket_lease
from vmsweep.remote.bucket_lease import Lease

FILE = "bucket.json"
"""This file names the run that a folder is a copy of. Two copies of one run differ only in how far they have got."""
COPY_SECONDS = 2.0
# Logs and other growing files must be sent whole each time. They may take this share of the time, with a pause between.
LARGE_FILES_TIME_SHARE = 0.05
LARGE_FILES_MIN_PAUSE_SECONDS = 10
LAST_TRY_SECONDS = 300.0  # The final copy is tried again for this long.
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
    """Tell whether the folder is a copy of the latest run that wrote to the bucket."""
    return _latest_run(url) == _run_of_folder(folder)


def put_aside_if_outdated(url: str, folder: Path, note: Note) -> None:
    """Move the folder's contents into a subfolder if the bucket has had a later run than the folder knows of."""
    _put_aside(folder, _latest_run(url), url, note)


def _latest_run(url: str) -> str | None:
    with s3.explain_errors(f"read {url}"):
        found = bucket_lease.read(S3Prefix(url))
    return found[0].run if found else None


def _run_of_folder(folder: Path) -> str | None:
    return json.loads((folder / FILE).read_bytes())["run"] if (folder / FILE).exists() else None


def fetch(url: str, folder: Path, run: str, note: Note) -> RunOutcome | None:
    """Download a sweep from its bucket, as is needed once the run's head has gone.

    Return the outcome of `run`, or None if the head did not store one.
    """
    put_aside_if_outdated(url, folder, note)
    with s3.explain_errors(f"read {url}"):
        prefix = S3Prefix(url)
        _download(prefix, folder, bucket_is_newer=True)
        found = prefix.get(f"outcomes/{run}.json")
    return RunOutcome.model_validate_json(found[0]) if found else None


def store_outcome(url: str, run: str, outcome: RunOutcome) -> None:
    """Store a run's outcome in the bucket. A failure is ignored, since a client can also get it from the head."""
    with contextlib.suppress(Unavailable), s3.explain_errors(f"write to {url}"):
        S3Prefix(url).put(f"outcomes/{run}.json", outcome.model_dump_json().encode())


def _put_aside(folder: Path, latest: str | None, url: str, note: Note) -> None:
    """Move the folder's contents into a subfolder unless they are a copy of the run `latest`.

    If the sweep has gone on elsewhere, this folder's last attempts may have been made again there, so the two copies
    must not be mixed.
    """
    parts = [folder / part for part in folder_sync.PARTS if (folder / part).exists()]
    if parts and latest and latest != _run_of_folder(folder):
        aside = folder / f"superseded-{datetime.now():%Y%m%d-%H%M%S}"
        aside.mkdir()
        for part in parts:
            part.rename(aside / part.name)
        note(f"{url} has had a later run than this folder knows of. The older copy is now in {aside}.")


def _download(prefix: S3Prefix, folder: Path, bucket_is_newer: bool = False) -> dict[str, int]:
    """Download the files that the folder lacks or has only a part of, and return the size of each file in the bucket.

    With `bucket_is_newer`, also download every file that a sweep rewrites, since its size says nothing about its age.
    """
    sizes = {name: size for name, size in prefix.sizes().items() if folder_sync.is_sweep_file(name)}

    def is_wanted(name: str) -> bool:
        gets_rewritten = not folder_sync.is_immutable(name) and name not in folder_sync.GROWING
        if bucket_is_newer and gets_rewritten:
            return True
        path = folder / name
        return not path.exists() or path.stat().st_size < sizes[name]

    _copy_in_order(filter(is_wanted, sizes), lambda name: prefix.download(name, folder / name))
    return sizes


def _copy_in_order(names: Iterable[str], copy: Callable[[str], None]) -> None:
    """Copy files in the order of `folder_sync.order`, so that an interrupted copy is still a consistent sweep.

    Files that have the same rank in that order are copied in parallel.
    """
    with ThreadPoolExecutor(s3.PARALLEL_TRANSFERS) as threads:
        for _, wave in itertools.groupby(sorted(names, key=folder_sync.order), folder_sync.order):
            list(threads.map(copy, wave))


class _Uploader:
    """This uploads a folder's new and changed files to its bucket, for as long as the lease is held."""

    def __init__(self, prefix: S3Prefix, folder: Path, lease: Lease, sizes_in_bucket: dict[str, int]) -> None:
        self._prefix = prefix
        self._folder = folder
        self._lease = lease
        self._sizes_in_bucket = sizes_in_bucket
        self._tree = folder_sync.SyncedFolder(folder)
        self._large_files_due = 0.0
        self._waiting: set[str] = set()

    def copy(self, everything: bool) -> None:
        """Upload what has changed. Unless `everything` is true, large files wait until their next turn is due."""
        for name, size, _ in self._tree.scan():
            is_in_bucket = folder_sync.is_immutable(name) and self._sizes_in_bucket.get(name) == size
            if not is_in_bucket:
                self._waiting.add(name)
        large = {name for name in self._waiting if name in folder_sync.GROWING or name.startswith("logs/")}
        store_rank = folder_sync.PARTS.index("store")
        after_store = {name for name in self._waiting - large if folder_sync.order(name)[0] > store_rank}
        _copy_in_order(self._waiting - large - after_store, self._upload)
        if everything or time.monotonic() >= self._large_files_due:
            began = time.monotonic()
            _copy_in_order(large, self._upload)
            pause = max(LARGE_FILES_MIN_PAUSE_SECONDS, (time.monotonic() - began) / LARGE_FILES_TIME_SHARE)
            self._large_files_due = time.monotonic() + pause
        _copy_in_order(after_store, self._upload)

    def _upload(self, name: str) -> None:
        if not self._lease.is_fresh:
            raise Unavailable(f"The lease on {self._prefix.url} could not be renewed.")
        with contextlib.suppress(FileNotFoundError):
            self._prefix.upload(name, self._folder / name)
        self._waiting.discard(name)


@contextlib.contextmanager
def syncing(url: str, folder: Path, note: Note, halt: threading.Event) -> Iterator[list[str]]:
    """Take the bucket's lease, fill the folder from the bucket, and upload the folder's changes during the block.

    After the block, the yielded list has the reason if the bucket lacks something. `halt` is set if another driver
    takes the lease.
    """
    prefix = S3Prefix(url)
    stop_copying = threading.Event()
    stop_renewing = threading.Event()
    problems: list[str] = []
    with lock.owning(folder), s3.explain_errors(f"use {url}"):
        lease = _take_lease(prefix, note)
        _put_aside(folder, lease.earlier_run, url, note)
        atomic.write_json(folder / FILE, {"run": lease.run})

    def renew() -> None:
        while not stop_renewing.wait(bucket_lease.RENEW_SECONDS):
            with contextlib.suppress(Unavailable), s3.explain_errors("renew the lease"):
                if not lease.renew():
                    problems.append(f"Another driver has taken over the sweep in {url}, so this one has stopped.")
                    halt.set()
                    return

    def keep_copying(uploader: _Uploader) -> None:
        failing = False
        while not stop_copying.wait(COPY_SECONDS):
            try:
                with s3.explain_errors(f"write to {url}"):
                    uploader.copy(everything=False)
                failing = False
            except Unavailable as error:
                if not failing:
                    note(f"{error} The sweep goes on, and the copy is tried again.")
                failing = True

    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        with lock.owning(folder), s3.explain_errors(f"read {url}"):
            uploader = _Uploader(prefix, folder, lease, _download(prefix, folder))
        copying = threading.Thread(target=keep_copying, args=[uploader], daemon=True)
        copying.start()
        try:
            yield problems
        finally:
            stop_copying.set()
            copying.join()
            if not problems:
                problems.extend(_last_copy(uploader, url))
    finally:
        stop_renewing.set()
        renewing.join()
        with contextlib.suppress(Unavailable), s3.explain_errors("give up the lease"):
            lease.renew(held=False)


def _take_lease(prefix: S3Prefix, note: Note) -> Lease:
    """Take the lease, unless the bucket is not a sweep and holds a file that a sweep could overwrite."""
    # An AWS role that has just been given access takes some seconds to have it.
    with_retries = s3.retry_on("AccessDenied", seconds=30)
    if not with_retries(bucket_lease.read, prefix):
        sizes = prefix.sizes()
        in_the_way = [name for name in sizes if name != FILE and folder_sync.is_sweep_file(name)]
        if in_the_way and "manifest.json" not in sizes:
            raise InputError(f"{prefix.url} is not a sweep, yet holds {in_the_way[0]}. Use another --out.")
    return Lease(prefix, note)


def _last_copy(uploader: _Uploader, url: str) -> list[str]:
    """Upload all that is left, with retries. Return a list that is empty, or that has the reason for giving up."""
    deadline = time.monotonic() + LAST_TRY_SECONDS
    while True:
        try:
            with s3.explain_errors(f"write to {url}"):
                uploader.copy(everything=True)
            return []
        except Unavailable as error:
            if time.monotonic() > deadline:
                return [f"{error} The local folder has it all, and the same command copies the rest."]
            time.sleep(COPY_SECONDS)


@contextlib.contextmanager
def watching(url: str) -> Iterator[tuple[Path, Callable[[Path], bool]]]:
    """Yield a temporary folder and a function that refreshes it, for `vmsweep status`.

    The function downloads only the small files that describe the sweep, and tells whether the sweep has a driver.
    """
    prefix = S3Prefix(url)

    def refresh(folder: Path) -> bool:
        with s3.explain_errors(f"read {url}"):
            found = bucket_lease.read(prefix)
            for name in ("manifest.json", "results.json", "status.json"):
                if data := prefix.get(name):
                    (folder / name).write_bytes(data[0])
            running = bool(found and found[0].held and prefix.age(bucket_lease.FILE) < bucket_lease.STALE_SECONDS)
        if not running and not (folder / "manifest.json").exists():
            raise InputError(f"{url} is not a sweep: it has no manifest.json.")
        return running

    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder), refresh
