"""Ray's HTTP interface."""

import json
import urllib.error
import urllib.request
from typing import Any, TypedDict

from .wire import RpcRefused


class Dashboard(TypedDict):
    url: str
    token: str | None


class Unanswered(RpcRefused):
    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        """The token is for this address alone."""


def fetch(dashboard: Dashboard, path: str, body: bytes | None = None, method: str | None = None) -> bytes:
    headers = {"Authorization": f"Bearer {dashboard['token']}"} if dashboard["token"] else {}
    request = urllib.request.Request(dashboard["url"] + path, body, headers, method=method)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirect).open(request, None, 60) as reply:
            return bytes(reply.read())
    except urllib.error.HTTPError as error:
        said = error.read(10_000).decode(errors="replace").strip()[-300:]
        raise Unanswered(f"Ray at {dashboard['url']} answered {error.code}: {said}", error.code) from None
    except OSError as error:
        raise Unanswered(
            f"Ray does not answer at {dashboard['url']}: {getattr(error, 'reason', error)}", None
        ) from None


def ask(dashboard: Dashboard, path: str, body: object = None) -> Any:
    return json.loads(fetch(dashboard, path, None if body is None else json.dumps(body).encode()))


def submit(dashboard: Dashboard, name: str, command: str) -> None:
    ask(dashboard, "/api/jobs/", {"submission_id": name, "entrypoint": command})


def ending(dashboard: Dashboard, job: str) -> str | None:
    """What Ray says of a job that has ended."""
    found = ask(dashboard, f"/api/jobs/{job}")
    return None if found["status"] in ("PENDING", "RUNNING") else str(found["message"] or found["status"])
