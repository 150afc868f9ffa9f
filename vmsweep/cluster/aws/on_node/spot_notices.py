"""Hear that a spot instance is about to be taken away. Only a spot worker's own process runs this."""

import contextlib
import os
import threading
import time
from datetime import datetime
from pathlib import Path

import httpx

POLL_SECONDS = 5
SPARE_SECONDS = 15


def watch(notice: Path, stopping: threading.Event) -> None:
    """Episodes get what time there is to finish. Then Ray is stopped, so that the others move at once."""
    endpoint = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") or "http://169.254.169.254"
    with httpx.Client(base_url=endpoint, timeout=2, trust_env=False) as client:
        while (end := _end(client)) is None:
            if stopping.wait(POLL_SECONDS):
                return
    notice.touch()
    stopping.wait(end - SPARE_SECONDS - time.time())
    stopping.set()


def _end(client: httpx.Client) -> float | None:
    with contextlib.suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
        token = client.put("/latest/api/token", headers={"X-aws-ec2-metadata-token-ttl-seconds": "60"})
        headers = {"X-aws-ec2-metadata-token": token.raise_for_status().text}
        action = client.get("/latest/meta-data/spot/instance-action", headers=headers).raise_for_status().json()
        return datetime.fromisoformat(action["time"]).timestamp()
    return None
