"""A stand-in for Docker Hub, GitHub's registry and a mirror, under their real names and with TLS.

It is an HTTPS proxy on loopback that answers every connection itself, and so passes nothing on. Its tokens, headers
and limits follow Docker's page "Docker Hub pull usage and limits".
"""

import base64
import contextlib
import datetime
import gzip
import json
import ssl
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.made_images import config_of, digest

HUB, AUTH, GITHUB, MIRROR = "registry-1.docker.io", "auth.docker.io", "ghcr.io", "mirror.example"
USER, PASSWORD = "ann", "dckr_pat_Zx81kQw7Lm20pVb5"
WINDOW_SECONDS = 21600


class Hub:
    """This holds the images, the pull counts and the request log of all three fake registries."""

    def __init__(self):
        self.environment = {}
        """These variables send a process's requests here."""
        self.limits = {None: 100, USER: 200}
        self.pulls = Counter()
        """This counts Docker Hub's manifest downloads in this window by user. None is the anonymous user."""
        self.requests = []
        self.private = set()
        self.interfere = lambda method, host, path: None
        """This may answer in place of the registry, or return "drop" to break the connection."""
        self._manifests, self._blobs = {}, {}

    def push(self, host, name, layers, **config):
        """Store an image, and return its manifest's digest."""

        def blob(data):
            self._blobs[digest(data)] = data
            return {"digest": digest(data), "size": len(data)}

        described = {
            "schemaVersion": 2,
            "config": blob(config_of(layers, **config)),
            "layers": [blob(gzip.compress(each, 1, mtime=0)) for each in layers],
        }
        manifest = json.dumps(described).encode()
        repository, _, tag = name.partition(":")
        for version in (tag or "latest", digest(manifest)):
            self._manifests[host, repository, version] = manifest
        return digest(manifest)

    def leave(self, pulls):
        """Leave this many anonymous pulls in the window."""
        self.pulls[None] = self.limits[None] - pulls

    def hosts_asked(self):
        return {host for _, host, _ in self.requests}

    def answer(self, method, host, path, authorization):
        self.requests.append((method, host, path))
        if answered := self.interfere(method, host, path):
            return answered
        if path.startswith("/token"):
            return self._token(host, parse_qs(urlsplit(path).query)["scope"][0].split(":")[1], authorization)
        repository, kind, version = path.removeprefix("/v2/").rsplit("/", 2)
        if host == MIRROR:
            return self._content(HUB, repository.removeprefix("hub/"), kind, version)
        user, _, granted = authorization.removeprefix("Bearer ").partition("|")
        if granted != repository:
            realm = f"https://{AUTH if host == HUB else host}/token"
            return 401, {"WWW-Authenticate": f'Bearer realm="{realm}",service="{host}"'}, b""
        if host != HUB or kind != "manifests":
            return self._content(host, repository, kind, version)
        user = user or None
        is_spent = self.pulls[user] >= self.limits[user]
        if method == "GET" and not is_spent:
            self.pulls[user] += 1
        limit = {
            "ratelimit-limit": f"{self.limits[user]};w={WINDOW_SECONDS}",
            "ratelimit-remaining": f"{self.limits[user] - self.pulls[user]};w={WINDOW_SECONDS}",
        }
        if is_spent:  # Retry-After is only here to spare the tests a minute's wait.
            return 429, limit | {"Retry-After": 1}, b"You have reached your pull rate limit."
        status, headers, content = self._content(host, repository, kind, version)
        return status, headers | limit, content

    def _token(self, host, repository, authorization):
        user = ""
        if authorization:
            if authorization != f"Basic {base64.b64encode(f'{USER}:{PASSWORD}'.encode()).decode()}":
                return 401 if host == AUTH else 403, {}, b""
            user = USER
        exists = any(key[:2] == (HUB if host == AUTH else host, repository) for key in self._manifests)
        may_pull = exists and (user or repository not in self.private)
        if not may_pull and host != AUTH:
            return 403, {}, b""
        # Docker Hub gives a token in any case, which then opens nothing.
        return 200, {}, json.dumps({"token": f"{user}|{repository if may_pull else ''}"}).encode()

    def _content(self, host, repository, kind, version):
        content = self._manifests.get((host, repository, version)) if kind == "manifests" else self._blobs.get(version)
        return (200, {"Docker-Content-Digest": digest(content)}, content) if content else (404, {}, b"")


def docker_config(folder, config=None, password=PASSWORD, host="https://index.docker.io/v1/"):
    """Write a config.json, by default as `docker login` does, and return its folder."""
    login = {"auths": {host: {"auth": base64.b64encode(f"{USER}:{password}".encode()).decode()}}}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(login if config is None else config))
    return str(folder)


def _certificate(path):
    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "stand-in")])
    certificate = (
        x509.CertificateBuilder(
            issuer_name=name,
            subject_name=name,
            public_key=key.public_key(),
            serial_number=1,
            not_valid_before=now - datetime.timedelta(days=1),
            not_valid_after=now + datetime.timedelta(days=1),
        )
        .add_extension(x509.SubjectAlternativeName(map(x509.DNSName, (HUB, AUTH, GITHUB, MIRROR))), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + private)
    return path


@contextlib.contextmanager
def serving(folder):
    """Run the proxy and yield its `Hub`. A process uses the proxy only if it is given `Hub.environment`."""
    hub = Hub()
    certificate = _certificate(folder / "stand-in.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)

    class Registry(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_GET(self):
            answer = hub.answer(self.command, self.headers["Host"], self.path, self.headers.get("Authorization", ""))
            if answer != "drop":
                status, headers, content = answer
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(content)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(content)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    class Proxy(Registry):
        def do_CONNECT(self):
            if hub.interfere("CONNECT", self.path.removesuffix(":443"), "") != "drop":
                self.send_response(200)
                self.end_headers()
                with contextlib.suppress(OSError), context.wrap_socket(self.connection, server_side=True) as inner:
                    Registry(inner, self.client_address, self.server)

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        proxy = f"http://127.0.0.1:{server.server_port}"
        direct = "127.0.0.1,localhost"
        hub.environment = {"HTTPS_PROXY": proxy, "https_proxy": proxy, "NO_PROXY": direct, "no_proxy": direct}
        hub.environment |= {"SSL_CERT_FILE": str(certificate), "VMSWEEP_IMAGE_SOURCE": ""}
        try:
            yield hub
        finally:
            server.shutdown()


@contextlib.contextmanager
def in_this_process(folder, monkeypatch):
    """Send the requests of this process and its children to a new `Hub`, and forget earlier logins and warnings."""
    from vmsweep.vm_images.sources import logins, registry

    logins.forget()
    registry.tell_once.cache_clear()
    monkeypatch.setattr(registry, "FIRST_WAIT_SECONDS", 0.001)
    with serving(folder) as hub:
        for name, value in hub.environment.items():
            monkeypatch.setenv(name, value)
        yield hub
    logins.forget()
