"""Put a task's files into its sandbox. The guest unpacks them, so the container needs no program for it."""

import asyncio
import functools
import hashlib
import io
import os
import posixpath
import tarfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from vmsweep.common import file_lists
from vmsweep.common.errors import InputError
from vmsweep.contracts.workspace import Workspace
from vmsweep.records.sandbox.stack import TaskFiles
from vmsweep.tasks.sandbox import commands

MAX_BYTES = 256 << 20  # of one source: the worker and the guest each hold it in memory

Owner = tuple[int, int]
ROOT: Owner = 0, 0


class Upload(BaseModel):
    """A file or folder, as a sample's metadata names it."""

    source: str
    """From the current folder, as the user's own parameter is."""
    target: str
    ignored: tuple[str, ...] = ()
    scripts: bool = False
    """Links are followed, and anybody may read the files and run the scripts."""
    digest: str = ""

    @classmethod
    def of(cls, source: str, target: str, ignored: Sequence[str] = (), scripts: bool = False) -> Self:
        upload = cls(source=source, target=target, ignored=tuple(ignored), scripts=scripts)
        upload.digest = upload.current_digest()
        return upload

    def listed(self) -> list[tuple[str, Path]]:
        """Each one's name below the source, and its path."""
        return list(_walk(self.source, self.ignored, self.scripts))

    def current_digest(self) -> str:
        """Of names, contents, and which files are programs. Other modes differ between two checkouts."""
        digest, size = hashlib.sha256(), 0
        try:
            for count, (name, path) in enumerate(_walk(self.source, self.ignored, self.scripts)):
                if (size := size + path.lstat().st_size) > MAX_BYTES or count > file_lists.MAX_FILES:
                    raise InputError(
                        f"{self.source} holds over {MAX_BYTES >> 20} MiB or {file_lists.MAX_FILES:,} files. "
                        "Leave some out, or put them in the image."
                    )
                if path.is_symlink():
                    digest.update(os.fsencode(f"{name}\0link\0{os.readlink(path)}\0"))
                elif path.is_file():
                    with path.open("rb") as file:
                        content = hashlib.file_digest(file, "sha256").hexdigest()
                    digest.update(os.fsencode(f"{name}\0{path.stat().st_mode & 0o100}\0{content}\0"))
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        return digest.hexdigest()[:32]


def needed(source: str | Path, ignored: Sequence[str] = ()) -> TaskFiles | Path:
    """If the source is itself a link, that one is followed."""
    path = Path(source).expanduser().absolute()
    if not path.is_dir():
        return path
    return TaskFiles(folder=str(path), paths=tuple(sorted(os.listdir(path))), ignored=tuple(ignored))


def _walk(source: str | Path, ignored: Sequence[str], follow: bool) -> Iterator[tuple[str, Path]]:
    yield ".", Path(source).expanduser().resolve()
    if isinstance(files := needed(source, ignored), TaskFiles):
        for name in file_lists.walk(folder := Path(files.folder), files.paths, files.ignored):
            if follow and (folder / name).is_symlink() and (folder / name).exists():
                yield from (
                    (os.path.normpath(f"{name}/{below}"), path) for below, path in _walk(folder / name, (), True)
                )
            else:
                yield name, folder / name


async def home_of(box: Workspace) -> tuple[str, Owner]:
    """The folder that commands start in, and their user."""
    script = 'pwd; while read -r name id _; do case $name in [UG]id:) echo "$id"; esac; done < /proc/self/status'
    run = await commands.timed(box, ["sh", "-c", script], commands.SETUP_SECONDS)
    if run.exit_code != 0:
        raise commands.SetupFailed(f"The image's sh does not run: {run.output[:500]}")
    folder, user, group = run.output.rstrip("\n").rsplit("\n", 2)
    return folder, (int(user), int(group))


async def reset(box: Workspace, removed: Sequence[str] = (), folders: Sequence[str] = ()) -> None:
    """Remove some paths. Then make others folders that anybody may write to, whatever they were."""
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
        for kind, paths in [(tarfile.CHRTYPE, removed), (tarfile.DIRTYPE, folders)]:
            for path in paths:
                tar.addfile(_member(path.lstrip("/"), kind, 0o777))
    await box.apply(archive.getvalue())


async def put(
    box: Workspace,
    uploads: Sequence[Upload],
    texts: Mapping[str, str] | None = None,
    home: str = "/",
    owner: Owner = ROOT,
) -> None:
    """Raises `OSError` only if the sandbox does not take them."""

    def named(path: str) -> str:
        return posixpath.normpath(posixpath.join(home, path)).lstrip("/") or "."

    def owned(info: tarfile.TarInfo, for_all: bool = False) -> tarfile.TarInfo:
        (info.uid, info.gid), info.uname, info.gname = owner, "", ""
        info.mode |= for_all * (0o755 if info.isdir() or info.name.endswith(".sh") or info.mode & 0o100 else 0o644)
        return info

    def pack() -> bytes:
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz", compresslevel=1) as tar:
            for upload in uploads:
                listed, fit = upload.listed(), functools.partial(owned, for_all=upload.scripts)
                for name, source in listed:
                    tar.add(source, named(f"{upload.target}/{name}"), recursive=False, filter=fit)
                if upload.current_digest() != upload.digest:
                    latest = max((path for _, path in listed), key=lambda path: path.lstat().st_mtime_ns)
                    raise commands.SetupFailed(
                        f"{upload.source} has changed during the sweep, most recently {latest}."
                        + " A suite's `ignore` can leave that out." * (not upload.scripts)
                    )
            for path, text in (texts or {}).items():
                data = text.encode()
                info = _member(named(path), tarfile.REGTYPE, 0o755 if data[:2] == b"#!" else 0o644, len(data))
                tar.addfile(owned(info), io.BytesIO(data))
        return archive.getvalue()

    try:
        packed = await asyncio.to_thread(pack)
    except OSError as error:
        raise commands.SetupFailed(f"The task's files cannot be read on the worker: {error}") from None
    await box.add(packed)


def _member(name: str, kind: bytes, mode: int, size: int = 0) -> tarfile.TarInfo:
    info = tarfile.TarInfo(name)
    info.type, info.mode, info.size, info.mtime = kind, mode, size, int(time.time())
    return info
