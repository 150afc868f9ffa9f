"""Put a task's files into its sandbox. The guest unpacks them, so the container needs no program for it."""

import asyncio
import hashlib
import io
import os
import posixpath
import stat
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

MAX_BYTES = 256 << 20
"""One upload may be this large. The worker and the guest each hold all of it in memory."""

Owner = tuple[int, int]
"""An owner is a user id and a group id."""
ROOT: Owner = 0, 0


class Upload(BaseModel):
    """This describes a file or folder to copy into a sandbox. It is stored in a sample's metadata."""

    source: str
    """A relative path starts from the current folder, as the path in the user's parameter does."""
    target: str
    ignored: tuple[str, ...] = ()
    scripts: bool = False
    """If this is true, links are followed, and every user may read the files and run the scripts."""
    digest: str = ""

    @classmethod
    def of(cls, source: str, target: str, ignored: Sequence[str] = (), scripts: bool = False) -> Self:
        """Describe an upload, with the digest that its source has at this moment."""
        upload = cls(source=source, target=target, ignored=tuple(ignored), scripts=scripts)
        upload.digest = upload.current_digest()
        return upload

    def listed(self) -> list[tuple[str, Path]]:
        """Return the name, relative to the source, and the path of everything that is uploaded."""
        return list(_walk(self.source, self.ignored, self.scripts))

    def current_digest(self) -> str:
        """Hash the files' names, their contents, and whether each is executable.

        The other mode bits are left out, because they differ between two checkouts.
        """
        digest = hashlib.sha256()
        size = 0
        try:
            for count, (name, path) in enumerate(_walk(self.source, self.ignored, self.scripts)):
                size += path.lstat().st_size
                if size > MAX_BYTES or count > file_lists.MAX_FILES:
                    raise InputError(
                        f"{self.source} holds over {MAX_BYTES >> 20} MiB or {file_lists.MAX_FILES:,} files. "
                        "Leave some out, or put them in the image."
                    )
                if path.is_symlink():
                    digest.update(os.fsencode(f"{name}\0link\0{os.readlink(path)}\0"))
                elif path.is_file():
                    with path.open("rb") as file:
                        content = hashlib.file_digest(file, "sha256").hexdigest()
                    digest.update(os.fsencode(f"{name}\0{path.stat().st_mode & stat.S_IXUSR}\0{content}\0"))
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        return digest.hexdigest()[:32]


def needed(source: str | Path, ignored: Sequence[str] = ()) -> TaskFiles | Path:
    """Describe the files that a cluster needs for this source. If the source is itself a link, it is followed."""
    path = Path(source).expanduser().absolute()
    if not path.is_dir():
        return path
    return TaskFiles(folder=str(path), paths=tuple(sorted(os.listdir(path))), ignored=tuple(ignored))


def _walk(source: str | Path, ignored: Sequence[str], follow_links: bool) -> Iterator[tuple[str, Path]]:
    """Yield the relative name and the path of the source itself, and then of everything in it."""
    yield ".", Path(source).expanduser().resolve()
    files = needed(source, ignored)
    if not isinstance(files, TaskFiles):
        return
    folder = Path(files.folder)
    for name in file_lists.walk(folder, files.paths, files.ignored):
        path = folder / name
        if follow_links and path.is_symlink() and path.exists():
            for inner_name, inner_path in _walk(path, ignored=(), follow_links=True):
                yield os.path.normpath(f"{name}/{inner_name}"), inner_path
        else:
            yield name, path


async def workdir_and_owner(box: Workspace) -> tuple[str, Owner]:
    """Return the folder in which the sandbox's commands start, and the user and group that run them."""
    script = 'pwd; while read -r name id _; do case $name in [UG]id:) echo "$id"; esac; done < /proc/self/status'
    run = await commands.run_with_timeout(box, ["sh", "-c", script], commands.SETUP_SECONDS)
    if run.exit_code != 0:
        raise commands.SetupFailed(f"The image's sh does not run: {run.output[:500]}")
    folder, user, group = run.output.rstrip("\n").rsplit("\n", 2)
    return folder, (int(user), int(group))


async def reset(box: Workspace, removed: Sequence[str] = (), folders: Sequence[str] = ()) -> None:
    """Delete the paths in `removed`. Then make each path in `folders` a world-writable folder, whatever it was."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for path in removed:
            # In an archive of changes, a character device marks a deleted path.
            tar.addfile(_member(path.lstrip("/"), tarfile.CHRTYPE, 0o777))
        for path in folders:
            tar.addfile(_member(path.lstrip("/"), tarfile.DIRTYPE, 0o777))
    await box.apply(archive.getvalue())


async def put(
    box: Workspace,
    uploads: Sequence[Upload],
    texts: Mapping[str, str] | None = None,
    workdir: str = "/",
    owner: Owner = ROOT,
) -> None:
    """Copy the uploads into the sandbox, and write each of `texts` to its path. Relative paths start from `workdir`.

    `OSError` means that the sandbox could not take the files. A problem on the worker raises `SetupFailed`.
    """
    try:
        archive = await asyncio.to_thread(_pack, uploads, texts or {}, workdir, owner)
    except OSError as error:
        raise commands.SetupFailed(f"The task's files cannot be read on the worker: {error}") from None
    await box.add(archive)


def _pack(uploads: Sequence[Upload], texts: Mapping[str, str], workdir: str, owner: Owner) -> bytes:
    """Return a gzipped tar archive to unpack at the sandbox's root."""

    def member_name(path: str) -> str:
        return posixpath.normpath(posixpath.join(workdir, path)).lstrip("/") or "."

    def with_owner(info: tarfile.TarInfo) -> tarfile.TarInfo:
        info.uid, info.gid = owner
        info.uname = info.gname = ""
        return info

    def with_owner_and_open_mode(info: tarfile.TarInfo) -> tarfile.TarInfo:
        is_executable = info.isdir() or info.name.endswith(".sh") or info.mode & stat.S_IXUSR
        info.mode |= 0o755 if is_executable else 0o644
        return with_owner(info)

    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as tar:
        for upload in uploads:
            listed = upload.listed()
            adjust = with_owner_and_open_mode if upload.scripts else with_owner
            for name, source in listed:
                tar.add(source, member_name(f"{upload.target}/{name}"), recursive=False, filter=adjust)
            _require_unchanged(upload, [source for _, source in listed])
        for path, text in texts.items():
            data = text.encode()
            mode = 0o755 if data.startswith(b"#!") else 0o644
            tar.addfile(with_owner(_member(member_name(path), tarfile.REGTYPE, mode, len(data))), io.BytesIO(data))
    return archive.getvalue()


def _require_unchanged(upload: Upload, paths: Sequence[Path]) -> None:
    """Raise `SetupFailed` if the upload's files differ from those that the sweep was planned with."""
    if upload.current_digest() == upload.digest:
        return
    latest = max(paths, key=lambda path: path.lstat().st_mtime_ns)
    message = f"{upload.source} has changed during the sweep, most recently {latest}."
    if not upload.scripts:
        message += " A suite's `ignore` can leave that out."
    raise commands.SetupFailed(message)


def _member(name: str, kind: bytes, mode: int, size: int = 0) -> tarfile.TarInfo:
    info = tarfile.TarInfo(name)
    info.type, info.mode, info.size, info.mtime = kind, mode, size, int(time.time())
    return info
