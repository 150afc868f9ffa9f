"""Make small container images for tests, and run a real registry to put them in."""

import contextlib
import gzip
import hashlib
import io
import json
import socket
import subprocess
import tarfile
from pathlib import Path

import httpx

from tests.support.common import eventually, started

BUSYBOX = Path("/bin/busybox")
PATH = ["PATH=/bin"]


def member(name, data=None, link=None, symlink=None, **fields):
    """Return a tar member and its data. It is a link if a target is given, a file if `data` is, and else a folder."""
    info = tarfile.TarInfo(name)
    if link or symlink:
        info.type = tarfile.LNKTYPE if link else tarfile.SYMTYPE
        info.linkname = link or symlink
    elif data is None:
        info.type = tarfile.DIRTYPE
        info.mode = 0o755
    else:
        info.size = len(data)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def layer(*members):
    """Return the bytes of a tar archive of these members."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for info, data in members:
            tar.addfile(info, None if data is None else io.BytesIO(data))
    return archive.getvalue()


def busybox():
    """Return a layer with BusyBox's programs and the users `root` and `app`."""
    applets = subprocess.check_output([BUSYBOX, "--list"], text=True).split()
    return layer(
        member("bin/busybox", BUSYBOX.read_bytes(), mode=0o755),
        *(member(f"bin/{name}", symlink="busybox") for name in applets if name != "busybox"),
        member("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n"),
        member("etc/group", b"root:x:0:\napp:x:1000:\n"),
        member("tmp", mode=0o1777),
    )


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def config_of(layers, architecture="amd64", **config):
    """Return the JSON config of an image with these layers."""
    rootfs = {"type": "layers", "diff_ids": [digest(each) for each in layers]}
    described = {"architecture": architecture, "os": "linux", "config": {"Env": PATH} | config, "rootfs": rootfs}
    return json.dumps(described).encode()


def docker_archive(path, layers, tag="made:latest", **config):
    """Write an image archive as `docker save` does, and return its absolute path."""
    names = [f"{number}/layer.tar" for number in range(len(layers))]
    manifest = json.dumps([{"Config": "config.json", "RepoTags": [tag], "Layers": names}]).encode()
    files = [
        ("manifest.json", manifest),
        ("config.json", config_of(layers, **config)),
        *zip(names, layers, strict=True),
    ]
    Path(path).write_bytes(layer(*(member(name, data) for name, data in files)))
    return Path(path).absolute()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def compressed(data):
    return gzip.compress(data, 1, mtime=0)


class Registry:
    def __init__(self, host, log):
        self.host = host
        self.log = log

    def push(self, name, layers, compress=compressed, **config):
        """Upload an image, and return its manifest's digest."""
        repository, _, tag = name.partition(":")
        base = f"http://{self.host}/v2/{repository}"

        def upload(data, kind):
            place = httpx.post(f"{base}/blobs/uploads/").headers["Location"]
            httpx.put(f"{place}&digest={digest(data)}", content=data, timeout=300).raise_for_status()
            return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest(data), "size": len(data)}

        kind = "application/vnd.oci.image.manifest.v1+json"
        manifest = {
            "schemaVersion": 2,
            "mediaType": kind,
            "config": upload(config_of(layers, **config), "config.v1+json"),
            "layers": [upload(compress(each), "layer.v1.tar+gzip") for each in layers],
        }
        response = httpx.put(f"{base}/manifests/{tag or 'latest'}", json=manifest, headers={"Content-Type": kind})
        return response.raise_for_status().headers["Docker-Content-Digest"]

    def blob_downloads(self):
        """List the digest of each blob download in the registry's log."""
        lines = [line for line in self.log.read_text().splitlines() if '"GET /v2/' in line and "/blobs/" in line]
        return [line.split("/blobs/")[1].split()[0] for line in lines]


@contextlib.contextmanager
def registry(folder):
    """Run Debian's docker-registry on loopback."""
    host = f"127.0.0.1:{free_port()}"
    config = {
        "version": 0.1,
        "log": {"level": "error"},
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": host},
    }
    (folder / "config.yml").write_text(json.dumps(config))

    def answers():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{host}/v2/").is_success

    with (
        (folder / "log").open("w") as log,
        started("docker-registry", "serve", folder / "config.yml", stdout=log, stderr=log),
    ):
        eventually(answers, 60)
        yield Registry(host, folder / "log")
