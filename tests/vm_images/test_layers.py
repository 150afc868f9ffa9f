"""A layer's disk holds exactly what its archive held. These tests use the real sqfstar in the jail, and no VM."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.made_images import config_of, docker_archive, layer, member
from vmsweep.records.sandbox.stack import Build, Image, TaskFiles
from vmsweep.vm_images import debian, guest_system, jail
from vmsweep.vm_images.images import layers, pinning
from vmsweep.vm_images.sources import names, oci

pytestmark = pytest.mark.vm

NOT_UTF8 = os.fsdecode(b"caf\xe9")
NAMES = ["plain", "é", NOT_UTF8, "n" * 100, "n" * 101, "é" * 127, "deep/" * 120 + "file", "two\nlines", "..dots", "*"]


async def unpacked(*members):
    """Convert the members to a disk, and return the folder into which unsquashfs has unpacked that disk."""
    Path("layer.tar").write_bytes(layer(*members))
    await layers.convert(Path("layer.tar").absolute(), Path.cwd())
    subprocess.run(["unsquashfs", "-q", "-n", "-d", "root", "disk"], check=True)
    return Path("root")


async def test_symlinks_keep_their_targets():
    targets = [
        start + rest
        for start in ["", "/", "//", "./", "../", "../../"]
        for rest in ["short", "é", NOT_UTF8, "t" * 99, "t" * 100, "t" * 511, "t" * 512, "t/" * 2040, "two\nlines "]
    ]
    root = await unpacked(*(member(str(place), symlink=target) for place, target in enumerate(targets)))
    assert [os.readlink(root / str(place)) for place in range(len(targets))] == targets


async def test_files_and_links_keep_their_names():
    target = "../" + "é" * 80
    members = []
    for name in NAMES:
        members += [
            member(f"files/{name}", os.fsencode(name)),
            member(f"hard/{name}", link=f"./files/{name}"),
            member(f"soft/{name}", symlink=target),
            member(f"hard-to-soft/{name}", link=f"/soft/{name}"),
        ]
    root = await unpacked(*members)
    for name in NAMES:
        assert (root / "files" / name).read_bytes() == os.fsencode(name)
        assert (root / "hard" / name).samefile(root / "files" / name)
        assert os.readlink(root / "soft" / name) == os.readlink(root / "hard-to-soft" / name) == target


async def test_extended_attributes_keep_their_bytes():
    attributes = {"user.empty": b"", "user.binary": b"\0\xff\n=", "user.é": "é".encode(), "user.path": b"/../x"}
    headers = {f"SCHILY.xattr.{name}": os.fsdecode(value) for name, value in attributes.items()}
    root = await unpacked(member("é" * 80, b"", pax_headers=headers), member("folder", pax_headers=headers))
    for path in [root / ("é" * 80), root / "folder"]:
        assert {name: os.getxattr(path, name) for name in attributes} == attributes


async def test_a_time_that_squashfs_cannot_hold_becomes_the_nearest_that_it_can():
    times = {-5: 0, 1_700_000_000: 1_700_000_000, 2**32 + 5: 2**32 - 1, 2**33 + 5: 2**32 - 1}
    root = await unpacked(*(member(str(time), b"", mtime=time) for time in times))
    assert {time: (root / str(time)).stat().st_mtime for time in times} == times


async def test_an_attribute_whose_name_cannot_be_passed_on_is_refused_with_its_file():
    archive = layer(member("odd", b"", pax_headers={"SCHILY.xattr.user.NAME": "1"}))
    Path("layer.tar").write_bytes(archive.replace(b"NAME", b"caf\xe9"))
    with pytest.raises(jail.JailError, match="'odd' has an extended attribute whose name is not UTF-8"):
        await layers.convert(Path("layer.tar").absolute(), Path.cwd())


async def test_a_corrected_conversion_replaces_the_guest_system(own_cache, monkeypatch):
    async def bootstrap(what, packages, script, archive):
        archive.write_bytes(layer(member("./boot/kernel", b""), member("./boot/initramfs", b"")))

    async def system():
        with contextlib.closing(await guest_system.system()) as entry:
            return entry.path.name, entry.build

    monkeypatch.setattr(debian, "bootstrap", bootstrap)
    before = await system()
    assert await system() == before
    monkeypatch.setattr(layers, "VERSION", "corrected")
    # The shared cache goes by an entry's name, and snapshots go by its build.
    assert set(await system()).isdisjoint(before)


async def test_a_corrected_conversion_replaces_layers_and_what_was_built_on_them(own_cache, monkeypatch):
    base = await pinning.resolve("base", names.from_user(str(docker_archive("base.tar", [layer(member("a", b""))]))))
    build = Build(dockerfile="FROM base", context=TaskFiles(), args={}, target=None, bases=("base",), network="none")
    built = Image(name="built", digest=f"sha256:{'0' * 64}", source="build", build=build, bases={"base": base})
    builds = []

    async def builder(image, folder):
        builds.append(layers.VERSION)
        async with pinning.prepare(base, None) as ready:
            key = ready.layers[0].about["key"]
        return oci.assemble(image.name, image.digest, config_of([layer(member("a", b""))]), [key])

    async def disk():
        async with pinning.prepare(built, builder) as ready:
            return ready.layers[0].path.name, ready.layers[0].build

    before = await disk()
    assert (await disk(), len(builds)) == (before, 1)
    monkeypatch.setattr(layers, "VERSION", "corrected")
    assert (pinning.is_cached(built), pinning.is_cached(base)) == (False, True)
    assert set(await disk()).isdisjoint(before)
    assert builds[1:] == ["corrected"]
