"""Pull images from a registry by the OCI distribution protocol, with the user's Docker logins."""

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
_REFUSAL_STATUSES = (400, 401, 403)  # ECR Public answers a stale login with 400.
_ACCEPT = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        *["oci.image.index.v1", "oci.image.manifest.v1"],
        *["docker.distribution.manifest.list.v2", "docker.distribution.manifest.v2"],
    )
)
_SUBSTITUTE_ADVICE = "or substitute another with --image NAME=OTHER"

T = TypeVar("T")


class ImageMissing(InputError):
    """A registry has no such image, or none that it will show to this user."""


class _TransientFailure(Exception):
    """The registry gave an answer that is worth retrying. `seconds` is the wait that it asked for, if any."""

    def __init__(self, response: httpx.Response, cause: str | None = None) -> None:
        super().__init__(cause or f"HTTP {response.status_code}")
        self.response = response
        self.seconds = _header_number(response, "Retry-After")


class Registry:
    """This is the `oci.LayerSource` for one image in a registry."""

    def __init__(self, name: str, client: httpx.AsyncClient) -> None:
        self._name = name
        self._reference = names.parse(name)
        self._client = client
        self._authorization: str | None = None
        self._has_login = False
        host = self._reference.host
        self._base = f"https://{'registry-1.' if host == names.HUB else ''}{host}"

    async def digest(self) -> str:
        """Return the digest that the name stands for. A HEAD request does not count against Docker Hub's pull limit."""

        async def ask() -> str | None:
            async with self._request("HEAD", f"manifests/{self._reference.version}") as response:
                return str(response.headers.get("Docker-Content-Digest", ""))

        if self._reference.version.startswith("sha256:"):
            return self._reference.version
        digest = await self._retrying(ask) or ""
        if re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
            return digest
        return oci.digest_of(await self._read(self._reference.version, is_manifest=True))

    async def allowance(self) -> PullAllowance | None:
        """Ask once what is left of the limit on pulls, without using one. Return None if there is no answer."""
        try:
            async with self._request("HEAD", f"manifests/{self._reference.version}") as response:
                return self._allowance(response)
        except PullLimit as limit:
            return limit.allowance
        except (_TransientFailure, httpx.HTTPError):
            return None
        except InputError as error:
            return PullAllowance(self._reference.host, refusal=str(error))

    async def manifest(self) -> oci.ImageManifest:
        document = await self._read(self._reference.version, is_manifest=True)
        return await oci.read_manifest(self._name, document, self._read)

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
        """Run `work`, and retry it with back-off while it fails in a way that may pass."""
        backoff = tenacity.wait_exponential(FIRST_WAIT_SECONDS, MAX_WAIT_SECONDS / 2)
        backoff_with_jitter = backoff + tenacity.wait_random(0, FIRST_WAIT_SECONDS)

        def failure(state: tenacity.RetryCallState) -> BaseException | None:
            return state.outcome.exception() if state.outcome else None

        def wait(state: tenacity.RetryCallState) -> float:
            asked = getattr(failure(state), "seconds", None)
            return backoff_with_jitter(state) if asked is None else float(min(asked, MAX_WAIT_SECONDS))

        def is_transient(error: BaseException) -> bool:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                return False
            return isinstance(error, _TransientFailure | httpx.TransportError)

        def report_retry(state: tenacity.RetryCallState) -> None:
            cause = str(failure(state)) or type(failure(state)).__name__
            progress.report(f"{self._reference.host}: {cause}; trying again in {state.upcoming_sleep:.0f} s")

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(is_transient),
            wait=wait,
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            before_sleep=report_retry,
            reraise=True,
        )
        try:
            return await retrying(work)
        except (_TransientFailure, httpx.HTTPError) as error:
            if isinstance(error, _TransientFailure) and error.response.status_code == 429:
                raise self._pull_limit(error.response) from None
            raise Unavailable(
                f"Cannot get the image {self._name} from {self._reference.host}: "
                f"{str(error) or type(error).__name__}. "
                f"Try again later, choose another --image-source, {_SUBSTITUTE_ADVICE}."
            ) from None

    @contextlib.asynccontextmanager
    async def _request(self, method: str, path: str) -> AsyncIterator[httpx.Response]:
        """Yield the registry's successful response to a request, after logging in if the registry asks for that."""
        response = await self._send(method, path)
        if response.status_code == 401 and self._is_from_registry(response):
            await response.aclose()
            response = await self._send_authorized(method, path, response.headers.get("WWW-Authenticate", ""))
        async with contextlib.aclosing(response):
            self._raise_for_status(response)
            yield response

    async def _send_authorized(self, method: str, path: str, challenge: str) -> httpx.Response:
        """Try each of the user's logins, and no login, until the registry accepts one."""
        host = self._reference.host
        known = await asyncio.to_thread(logins.for_host, host)
        refused: list[logins.Login | None] = []
        for login in known.in_order():
            self._has_login = login is not None
            self._authorization = await self._authorize(challenge, login)
            if self._authorization:
                response = await self._send(method, path)
                if response.status_code not in _REFUSAL_STATUSES:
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
        """Send one request. If TLS cannot connect, fall back on plain HTTP where that is allowed."""
        # httpx drops the authorization when it follows a redirect to another host, as blobs often need.
        headers = {"Accept": _ACCEPT, "Accept-Encoding": "identity"}
        if self._authorization:
            headers["Authorization"] = self._authorization
        base = self._base
        request = self._client.build_request(method, f"{base}/v2/{self._reference.repository}/{path}", headers=headers)
        try:
            response = await self._client.send(request, stream=True, follow_redirects=True)
        except httpx.ConnectError:
            if not base.startswith("https:") or not _allows_plain_http(self._reference.host):
                raise
        else:
            if response.status_code == 401 and not self._is_from_registry(response):
                return await self._send_anonymously(response)
            return response
        self._base = base.replace("https:", "http:")
        try:
            return await self._send(method, path)
        except httpx.ConnectError:
            self._base = base  # The registry is down, and may have TLS when it is back.
            raise

    def _is_from_registry(self, response: httpx.Response) -> bool:
        """Tell whether an answer is the registry's own, and not that of a host to which it has redirected."""
        base = httpx.URL(self._base)
        return response.url.netloc == base.netloc and response.url.scheme in ("https", base.scheme)

    async def _send_anonymously(self, refusal: httpx.Response) -> httpx.Response:
        """Answer another host's challenge. That host names the realm, so the realm must not get the user's login."""
        await refusal.aclose()
        challenge = refusal.headers.get("WWW-Authenticate", "")
        authorization = await self._authorize(challenge, login=None, scope=_challenge_options(challenge).get("scope"))
        if not authorization:
            return refusal
        refusal.request.headers["Authorization"] = authorization
        return await self._client.send(refusal.request, stream=True, follow_redirects=True)

    def _raise_for_status(self, response: httpx.Response) -> None:
        if response.status_code == 429:
            # A 429 with neither of these signs may be only a brief request to slow down.
            is_long = (_header_number(response, "Retry-After") or 0) > MAX_WAIT_SECONDS
            if is_long or _header_number(response, "ratelimit-remaining") == 0:
                raise self._pull_limit(response)
        if response.status_code in (408, 429) or response.status_code >= 500:
            raise _TransientFailure(response)
        if response.status_code in (401, 403):
            raise self._refusal(None)
        if response.status_code == 404:
            raise ImageMissing(f"The image {self._name} does not exist. Check its name and tag, {_SUBSTITUTE_ADVICE}.")
        response.raise_for_status()

    def _refusal(self, known: logins.RegistryLogins | None) -> ImageMissing:
        host = self._reference.host
        more = ""
        if known and known.problem:
            more = f" Docker's login cannot be read, since {known.problem}."
        elif known and known.found:
            more = " Your login was tried, and may have expired."
        return ImageMissing(
            f"{host} refused the image {self._name}: it does not exist, or is private.{more} "
            f"Check its name, run `docker login {host}`, {_SUBSTITUTE_ADVICE}."
        )

    def _allowance(self, response: httpx.Response) -> PullAllowance:
        """Read headers such as `ratelimit-limit: 100;w=21600`, which allows 100 pulls in that many seconds."""
        window = re.search(r";\s*w=(\d{1,9})", response.headers.get("ratelimit-limit", ""))
        return PullAllowance(
            self._reference.host,
            remaining=0 if response.status_code == 429 else _header_number(response, "ratelimit-remaining"),
            limit=_header_number(response, "ratelimit-limit"),
            window_seconds=int(window[1]) if window else None,
            has_login=self._has_login,
            retry_seconds=min(_header_number(response, "Retry-After") or RETRY_SECONDS, MAX_LIMIT_WAIT_SECONDS),
        )

    def _pull_limit(self, response: httpx.Response) -> PullLimit:
        allowance = self._allowance(response)
        problem = (
            f"Cannot get the image {self._name}: HTTP 429. The pull limit of {allowance.host} is reached"
            f"{allowance.terms}. Try again later, or do one of these:"
        )
        ways = allowance.ways_out(has_swe_images=bool(epochs_build(self._name.partition("@")[0])))
        error = PullLimit("\n  ".join([problem, *ways]))
        error.allowance = allowance
        return error

    async def _authorize(self, challenge: str, login: logins.Login | None, scope: str | None = None) -> str | None:
        """Return the Authorization header for a login, or for none. Return None if the registry grants none."""
        basic = httpx.BasicAuth(login.username, login.password) if login and login.password else None
        options = _challenge_options(challenge)
        if not challenge.lower().startswith("bearer") or "realm" not in options:
            if basic is None:
                return None
            return next(basic.auth_flow(httpx.Request("GET", self._base))).headers["Authorization"]
        if not options["realm"].startswith(("https:", self._base.partition("/")[0])):
            raise InputError(f"{self._reference.host} asks for credentials over plain HTTP, at {options['realm']}.")
        scope = scope or f"repository:{self._reference.repository}:pull"
        asked = {"service": options.get("service", ""), "scope": scope}
        if login and login.identity_token:
            form = {"grant_type": "refresh_token", "refresh_token": login.identity_token, "client_id": "vmsweep"}
            response = await self._client.post(options["realm"], data=asked | form)
        else:
            response = await self._client.get(options["realm"], params=asked, auth=basic)
        if response.status_code in _REFUSAL_STATUSES:
            return None
        self._raise_for_status(response)
        try:
            return f"Bearer {response.json().get('token') or response.json()['access_token']}"
        except (ValueError, KeyError, AttributeError):
            raise _TransientFailure(response, "it gave no token") from None


def _challenge_options(challenge: str) -> dict[str, str]:
    return dict(re.findall(r'(\w+)="([^"]*)"', challenge))


def _header_number(response: httpx.Response, header: str) -> int | None:
    """Return the whole number that a header starts with, or None if there is none."""
    found = re.fullmatch(r"(\d{1,9})(\s*[;,].*)?", response.headers.get(header, "").strip(), re.ASCII)
    return int(found[1]) if found else None


@functools.cache
def tell_once(text: str) -> None:
    """Report something that would otherwise be repeated for every image, or at every try."""
    progress.report(text)


def _allows_plain_http(host: str) -> bool:
    """Tell whether a registry needs no TLS. As in Docker, that holds on loopback and for those that the user lists."""
    name = httpx.URL(f"http://{host}").host
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(name).is_loopback:
            return True
    return name == "localhost" or host in os.environ.get("VMSWEEP_INSECURE_REGISTRIES", "").split(",")
