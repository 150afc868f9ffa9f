"""Images in a registry, by the OCI distribution protocol, with the user's Docker credentials."""

import asyncio
import contextlib
import functools
import hashlib
import ipaddress
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import httpx
import tenacity

from vmsweep.common.errors import InputError, Unavailable
from vmsweep.records.sandbox.image_source import epochs_build
from vmsweep.records.sandbox.pull_limits import RETRY_SECONDS, PullAllowance, PullLimit
from vmsweep.vm_images import progress
from vmsweep.vm_images.images.layers import MAX_LAYER_BYTES
from vmsweep.vm_images.sources import logins, names, oci

ATTEMPTS = 8
MAX_WAIT_SECONDS = 120
FIRST_WAIT_SECONDS = 1.0
MAX_LIMIT_WAIT_SECONDS = 600
_REFUSALS = (400, 401, 403)  # ECR Public answers a stale login with 400
_ACCEPT = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        *["oci.image.index.v1", "oci.image.manifest.v1"],
        *["docker.distribution.manifest.list.v2", "docker.distribution.manifest.v2"],
    )
)
_SUBSTITUTE = "or substitute another with --image NAME=OTHER"

T = TypeVar("T")


class ImageMissing(InputError):
    """A registry has no such image, or none that it will show to this user."""


class _Busy(Exception):
    def __init__(self, response: httpx.Response, cause: str | None = None) -> None:
        super().__init__(cause or f"HTTP {response.status_code}")
        self.response = response
        self.seconds = _number(response, "Retry-After")


class Registry:
    def __init__(self, name: str, client: httpx.AsyncClient) -> None:
        self._name = name
        self._reference = names.parse(name)
        self._client = client
        self._authorization: str | None = None
        self._has_login = False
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

    async def allowance(self) -> PullAllowance | None:
        """Ask once what is left of the limit on pulls, without using one. Return None if there is no answer."""
        try:
            async with self._request("HEAD", f"manifests/{self._reference.version}") as response:
                return self._allowance(response)
        except PullLimit as limit:
            return limit.allowance
        except (_Busy, httpx.HTTPError):
            return None
        except InputError as error:
            return PullAllowance(self._reference.host, refusal=str(error))

    async def manifest(self) -> oci.ImageManifest:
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
        backoff = tenacity.wait_exponential(FIRST_WAIT_SECONDS, MAX_WAIT_SECONDS / 2)
        backoff_with_jitter = backoff + tenacity.wait_random(0, FIRST_WAIT_SECONDS)

        def failure(state: tenacity.RetryCallState) -> BaseException | None:
            return state.outcome.exception() if state.outcome else None

        def wait(state: tenacity.RetryCallState) -> float:
            asked = getattr(failure(state), "seconds", None)
            return backoff_with_jitter(state) if asked is None else float(min(asked, MAX_WAIT_SECONDS))

        def may_pass(error: BaseException) -> bool:
            return isinstance(error, _Busy | httpx.TransportError) and "CERTIFICATE_VERIFY_FAILED" not in str(error)

        def tell(state: tenacity.RetryCallState) -> None:
            cause = str(failure(state)) or type(failure(state)).__name__
            progress.report(f"{self._reference.host}: {cause}; trying again in {state.upcoming_sleep:.0f} s")

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(may_pass),
            wait=wait,
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            before_sleep=tell,
            reraise=True,
        )
        try:
            return await retrying(work)
        except (_Busy, httpx.HTTPError) as error:
            if isinstance(error, _Busy) and error.response.status_code == 429:
                raise self._pull_limit(error.response) from None
            raise Unavailable(
                f"Cannot get the image {self._name} from {self._reference.host}: "
                f"{str(error) or type(error).__name__}. Try again later, choose another --image-source, {_SUBSTITUTE}."
            ) from None

    @contextlib.asynccontextmanager
    async def _request(self, method: str, path: str) -> AsyncIterator[httpx.Response]:
        response = await self._send(method, path)
        if response.status_code == 401 and self._is_own(response):
            await response.aclose()
            response = await self._send_authorized(method, path, response.headers.get("WWW-Authenticate", ""))
        async with contextlib.aclosing(response):
            self._check(response)
            yield response

    async def _send_authorized(self, method: str, path: str, challenge: str) -> httpx.Response:
        """Try each of the user's logins, and no login, until the registry accepts one."""
        host = self._reference.host
        known = await asyncio.to_thread(logins.of, host)
        refused: list[logins.Login | None] = []
        for login in known.in_order():
            self._has_login = login is not None
            self._authorization = await self._authorize(challenge, login)
            if self._authorization:
                response = await self._send(method, path)
                if response.status_code not in _REFUSALS:
                    break
                await response.aclose()
            refused.append(login)
        else:
            raise self._refusal(known)
        stale = {each for each in refused if each and each not in known.stale}
        known.stale |= stale
        if login is None and stale:
            tell_once(f"{host} refused your login, so it is asked without one. To renew it: docker login {host}")
        elif login is None and known.problem:
            tell_once(f"{host} is asked without a login. Docker's login cannot be read, since {known.problem}.")
        return response

    async def _send(self, method: str, path: str) -> httpx.Response:
        # httpx drops the authorization when it follows a redirect to another host, as blobs often need.
        headers = {"Accept": _ACCEPT, "Accept-Encoding": "identity"}
        headers |= {"Authorization": self._authorization} if self._authorization else {}
        base = self._base
        request = self._client.build_request(method, f"{base}/v2/{self._reference.repository}/{path}", headers=headers)
        try:
            response = await self._client.send(request, stream=True, follow_redirects=True)
        except httpx.ConnectError:
            if not base.startswith("https:") or not _may_be_plain(self._reference.host):
                raise
        else:
            if response.status_code == 401 and not self._is_own(response):
                return await self._send_anonymously(response)
            return response
        self._base = base.replace("https:", "http:")
        try:
            return await self._send(method, path)
        except httpx.ConnectError:
            self._base = base  # the registry is down, and may have TLS when it is back
            raise

    def _is_own(self, response: httpx.Response) -> bool:
        """Tell whether an answer is the registry's own, and not that of a host to which it has redirected."""
        base = httpx.URL(self._base)
        return response.url.netloc == base.netloc and response.url.scheme in ("https", base.scheme)

    async def _send_anonymously(self, refusal: httpx.Response) -> httpx.Response:
        """Answer another host's challenge. That host names the realm, so the realm must not get the user's login."""
        await refusal.aclose()
        challenge = refusal.headers.get("WWW-Authenticate", "")
        if not (authorization := await self._authorize(challenge, None, _options(challenge).get("scope"))):
            return refusal
        refusal.request.headers["Authorization"] = authorization
        return await self._client.send(refusal.request, stream=True, follow_redirects=True)

    def _check(self, response: httpx.Response) -> None:
        if response.status_code == 429:
            # A 429 with neither of these signs may be only a brief request to slow down.
            is_long = (_number(response, "Retry-After") or 0) > MAX_WAIT_SECONDS
            if is_long or _number(response, "ratelimit-remaining") == 0:
                raise self._pull_limit(response)
        if response.status_code in (408, 429) or response.status_code >= 500:
            raise _Busy(response)
        if response.status_code in (401, 403):
            raise self._refusal(None)
        if response.status_code == 404:
            raise ImageMissing(f"The image {self._name} does not exist. Check its name and tag, {_SUBSTITUTE}.")
        response.raise_for_status()

    def _refusal(self, known: logins.Logins | None) -> ImageMissing:
        host, more = self._reference.host, ""
        if known and known.problem:
            more = f" Docker's login cannot be read, since {known.problem}."
        elif known and known.found:
            more = " Your login was tried, and may have expired."
        return ImageMissing(
            f"{host} refused the image {self._name}: it does not exist, or is private.{more} "
            f"Check its name, run `docker login {host}`, {_SUBSTITUTE}."
        )

    def _allowance(self, response: httpx.Response) -> PullAllowance:
        """Read headers such as `ratelimit-limit: 100;w=21600`, which allows 100 pulls in that many seconds."""
        window = re.search(r";\s*w=(\d{1,9})", response.headers.get("ratelimit-limit", ""))
        return PullAllowance(
            self._reference.host,
            remaining=0 if response.status_code == 429 else _number(response, "ratelimit-remaining"),
            limit=_number(response, "ratelimit-limit"),
            window_seconds=int(window[1]) if window else None,
            has_login=self._has_login,
            retry_seconds=min(_number(response, "Retry-After") or RETRY_SECONDS, MAX_LIMIT_WAIT_SECONDS),
        )

    def _pull_limit(self, response: httpx.Response) -> PullLimit:
        allowance = self._allowance(response)
        news = (
            f"Cannot get the image {self._name}: HTTP 429. The pull limit of {allowance.host} is reached"
            f"{allowance.terms}. Try again later, or do one of these:"
        )
        ways = allowance.ways_out(has_swe_images=bool(epochs_build(self._name.partition("@")[0])))
        error = PullLimit("\n  ".join([news, *ways]))
        error.allowance = allowance
        return error

    async def _authorize(self, challenge: str, login: logins.Login | None, scope: str | None = None) -> str | None:
        """Return the Authorization header for a login, or for none. Return None if the registry grants none."""
        basic = httpx.BasicAuth(login.username, login.password) if login and login.password else None
        options = _options(challenge)
        if not challenge.lower().startswith("bearer") or "realm" not in options:
            return next(basic.auth_flow(httpx.Request("GET", self._base))).headers["Authorization"] if basic else None
        if not options["realm"].startswith(("https:", self._base.partition("/")[0])):
            raise InputError(f"{self._reference.host} asks for credentials over plain HTTP, at {options['realm']}.")
        scope = scope or f"repository:{self._reference.repository}:pull"
        asked = {"service": options.get("service", ""), "scope": scope}
        if login and login.identity_token:
            form = {"grant_type": "refresh_token", "refresh_token": login.identity_token, "client_id": "vmsweep"}
            response = await self._client.post(options["realm"], data=asked | form)
        else:
            response = await self._client.get(options["realm"], params=asked, auth=basic)
        if response.status_code in _REFUSALS:
            return None
        self._check(response)
        try:
            return f"Bearer {response.json().get('token') or response.json()['access_token']}"
        except (ValueError, KeyError, AttributeError):
            raise _Busy(response, "it gave no token") from None


def _options(challenge: str) -> dict[str, str]:
    return dict(re.findall(r'(\w+)="([^"]*)"', challenge))


def _number(response: httpx.Response, header: str) -> int | None:
    found = re.fullmatch(r"(\d{1,9})(\s*[;,].*)?", response.headers.get(header, "").strip(), re.ASCII)
    return int(found[1]) if found else None


@functools.cache
def tell_once(text: str) -> None:
    """Report something that would otherwise be repeated for every image, or at every try."""
    progress.report(text)


def _may_be_plain(host: str) -> bool:
    """As in Docker, a registry on loopback needs no TLS."""
    name = httpx.URL(f"http://{host}").host
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(name).is_loopback:
            return True
    return name == "localhost" or host in os.environ.get("VMSWEEP_INSECURE_REGISTRIES", "").split(",")
