"""Images in a registry, by the OCI distribution protocol, with the user's Docker credentials."""

import asyncio
import contextlib
import hashlib
import ipaddress
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import httpx
import tenacity

from vmsweep.records.errors import InputError, Unavailable
from vmsweep.vm_images import progress
from vmsweep.vm_images.layers import MAX_LAYER_BYTES
from vmsweep.vm_images.sources import names, oci

ATTEMPTS = 8
MAX_WAIT_SECONDS = 120
_ACCEPT = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        *["oci.image.index.v1", "oci.image.manifest.v1"],
        *["docker.distribution.manifest.list.v2", "docker.distribution.manifest.v2"],
    )
)
_SUBSTITUTE = "or substitute another with --image NAME=OTHER"

T = TypeVar("T")


class _Busy(Exception):
    def __init__(self, response: httpx.Response) -> None:
        super().__init__(f"HTTP {response.status_code}")
        asked = response.headers.get("Retry-After", "")
        self.seconds = min(int(asked[:9]), MAX_WAIT_SECONDS) if asked.isdecimal() else None


class Registry:
    def __init__(self, name: str, client: httpx.AsyncClient) -> None:
        self._name = name
        self._reference = names.parse(name)
        self._client = client
        self._authorization: str | None = None
        host = self._reference.host
        self._base = f"https://{'registry-1.' if host == names.HUB else ''}{host}"

    async def digest(self) -> str:
        """What the name stands for now. A HEAD request does not count against Docker Hub's limit on pulls."""

        async def ask() -> str | None:
            async with self._request("HEAD", f"manifests/{self._reference.version}") as response:
                return str(response.headers.get("Docker-Content-Digest", ""))

        if self._reference.version.startswith("sha256:"):
            return self._reference.version
        digest = await self._retrying(ask) or ""
        if re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
            return digest
        return oci.digest_of(await self._read(self._reference.version, True))

    async def manifest(self) -> oci.Manifest:
        return await oci.read_manifest(self._name, await self._read(self._reference.version, True), self._read)

    async def fetch(self, layer: oci.Layer, target: Path) -> None:
        async def download() -> None:
            digest = hashlib.sha256()
            async with self._request("GET", f"blobs/{layer.blob}") as response:
                with target.open("wb") as file:
                    async for chunk in response.aiter_raw(1 << 20):
                        digest.update(chunk)
                        file.write(chunk)
                        if file.tell() > MAX_LAYER_BYTES:
                            raise InputError(f"A layer of {self._name} is over {MAX_LAYER_BYTES >> 30} GiB.")
            if f"sha256:{digest.hexdigest()}" != layer.blob:
                raise Unavailable(f"The registry sent other contents for layer {layer.blob} of {self._name}.")

        await self._retrying(download)

    async def _read(self, version: str, is_manifest: bool) -> bytes:
        async def read() -> bytes:
            async with self._request("GET", f"{'manifests' if is_manifest else 'blobs'}/{version}") as response:
                data = b""
                async for chunk in response.aiter_raw(1 << 20):
                    data += chunk
                    if len(data) > oci.MAX_JSON_BYTES:
                        raise InputError(
                            f"The manifest or config of {self._name} is over {oci.MAX_JSON_BYTES >> 20} MiB."
                        )
                return data

        return await self._retrying(read)

    async def _retrying(self, work: Callable[[], Awaitable[T]]) -> T:
        backoff = tenacity.wait_exponential_jitter(max=MAX_WAIT_SECONDS / 2)

        def failure(state: tenacity.RetryCallState) -> BaseException | None:
            return state.outcome.exception() if state.outcome else None

        def wait(state: tenacity.RetryCallState) -> float:
            asked = getattr(failure(state), "seconds", None)
            return backoff(state) if asked is None else float(asked)

        def stop(state: tenacity.RetryCallState) -> bool:
            # With no connection at all, more attempts would only delay the message.
            return state.attempt_number >= (2 if isinstance(failure(state), httpx.ConnectError) else ATTEMPTS)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((_Busy, httpx.TransportError)),
            wait=wait,
            stop=stop,
            before_sleep=lambda state: progress.report(f"{self._reference.host}: {failure(state)}; trying again"),
            reraise=True,
        )
        try:
            return await retrying(work)
        except (_Busy, httpx.HTTPError) as error:
            raise Unavailable(
                f"Cannot get the image {self._name} from {self._reference.host}: {error or type(error).__name__}. "
                f"Try again later, {_SUBSTITUTE}."
            ) from None

    @contextlib.asynccontextmanager
    async def _request(self, method: str, path: str) -> AsyncIterator[httpx.Response]:
        response = await self._send(method, path)
        if response.status_code == 401:
            await response.aclose()
            self._authorization = await self._authorize(response.headers.get("WWW-Authenticate", ""))
            response = await self._send(method, path)
        async with contextlib.aclosing(response):
            self._check(response)
            yield response

    async def _send(self, method: str, path: str) -> httpx.Response:
        # httpx drops the authorization when it follows a redirect to another host, as blobs often need.
        headers = {"Accept": _ACCEPT, "Accept-Encoding": "identity"}
        headers |= {"Authorization": self._authorization} if self._authorization else {}
        base = self._base
        request = self._client.build_request(method, f"{base}/v2/{self._reference.repository}/{path}", headers=headers)
        try:
            return await self._client.send(request, stream=True, follow_redirects=True)
        except httpx.ConnectError:
            if not base.startswith("https:") or not _may_be_plain(self._reference.host):
                raise
            self._base = base.replace("https:", "http:")
            return await self._send(method, path)

    def _check(self, response: httpx.Response) -> None:
        if response.status_code == 429 or response.status_code >= 500:
            raise _Busy(response)
        if response.status_code in (401, 403):
            raise InputError(
                f"{self._reference.host} refused the image {self._name}: it does not exist, or is private. "
                f"Check its name, run `docker login {self._reference.host}`, {_SUBSTITUTE}."
            )
        if response.status_code == 404:
            raise InputError(f"The image {self._name} does not exist. Check its name and tag, {_SUBSTITUTE}.")
        response.raise_for_status()

    async def _authorize(self, challenge: str) -> str | None:
        found = await asyncio.to_thread(_credentials, self._reference.host)
        login = httpx.BasicAuth(found["username"], found["password"]) if found.get("password") else None
        options = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if not challenge.lower().startswith("bearer") or "realm" not in options:
            return next(login.auth_flow(httpx.Request("GET", self._base))).headers["Authorization"] if login else None
        if not options["realm"].startswith(("https:", self._base.partition("/")[0])):
            raise InputError(f"{self._reference.host} asks for credentials over plain HTTP, at {options['realm']}.")
        asked = {"service": options.get("service", ""), "scope": f"repository:{self._reference.repository}:pull"}
        if refresh := found.get("identitytoken"):
            form = asked | {"grant_type": "refresh_token", "refresh_token": refresh, "client_id": "vmsweep"}
            response = await self._client.post(options["realm"], data=form)
        else:
            response = await self._client.get(options["realm"], params=asked, auth=login)
        self._check(response)
        try:
            return f"Bearer {response.json().get('token') or response.json()['access_token']}"
        except (ValueError, KeyError, AttributeError):
            raise Unavailable(f"{self._reference.host} gave no token for {self._name}.") from None


def _may_be_plain(host: str) -> bool:
    """As in Docker, a registry on loopback needs no TLS."""
    name = httpx.URL(f"http://{host}").host
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(name).is_loopback:
            return True
    return name == "localhost" or host in os.environ.get("VMSWEEP_INSECURE_REGISTRIES", "").split(",")


def _credentials(host: str) -> dict[str, Any]:
    """From Docker's config.json, or the credential helper that it names."""
    import docker.auth
    import docker.errors

    try:
        found = docker.auth.load_config().resolve_authconfig(host) or {}
    except docker.errors.DockerException as error:
        raise InputError(f"Docker's credentials for {host} cannot be read: {error}") from None
    return {name.lower(): value for name, value in found.items()}
