"""A small client for the HTTP API of Ray's dashboard."""

import json
import urllib.error
import urllib.request
from typing import Any, TypedDict

from .wire import RpcRefused


class Dashboard(TypedDict):
    url: str
    token: str | None


class DashboardError(RpcRefused):
    """The dashboard answered with the HTTP error `status` or, if that is None, did not answer at all."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        """Follow no redirect, because the token must not go to any other address."""


def fetch(dashboard: Dashboard, path: str, body: bytes | None = None, method: str | None = None) -> bytes:
    """Send one request, bypassing any proxy, and return the body of the reply."""
    headers = {"Authorization": f"Bearer {dashboard['token']}"} if dashboard["token"] else {}
    request = urllib.request.Request(dashboard["url"] + path, body, headers, method=method)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirect)
    try:
        with opener.open(request, timeout=60) as reply:
            return bytes(reply.read())
    except urllib.error.HTTPError as error:
        detail = error.read(10_000).decode(errors="replace").strip()[-300:]
        raise DashboardError(f"Ray at {dashboard['url']} answered {error.code}: {detail}", error.code) from None
    except OSError as error:
        raise DashboardError(
            f"Ray does not answer at {dashboard['url']}: {getattr(error, 'reason', error)}", status=None
        ) from None


def ask(dashboard: Dashboard, path: str, body: object = None) -> Any:
    """Send a GET request, or a POST request if there is a body, and return the reply's JSON."""
    return json.loads(fetch(dashboard, path, None if body is None else json.dumps(body).encode()))


def submit(dashboard: Dashboard, name: str, command: str) -> None:
    ask(dashboard, "/api/jobs/", {"submission_id": name, "entrypoint": command})


def job_ending(dashboard: Dashboard, job: str) -> str | None:
    """Return Ray's message about a job that has ended, or None while the job is pending or running."""
    found = ask(dashboard, f"/api/jobs/{job}")
    return None if found["status"] in ("PENDING", "RUNNING") else str(found["message"] or found["status"])
