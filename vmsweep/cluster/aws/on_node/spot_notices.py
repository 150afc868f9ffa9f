"""Watch for the notice that AWS is about to take a spot instance away. Only a spot worker's main process runs this."""

import contextlib
import os
import threading
import time
from datetime import datetime
from pathlib import Path

import httpx

POLL_SECONDS = 5
SPARE_SECONDS = 15
"""Ray is stopped this long before AWS takes the instance away."""


def watch(notice: Path, stopping: threading.Event) -> None:
    """Create the file `notice` when an interruption is announced, and set `stopping` shortly before it happens.

    Episodes get the time in between to finish. Stopping Ray then makes the unfinished ones move to another node at
    once.
    """
    endpoint = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") or "http://169.254.169.254"
    with httpx.Client(base_url=endpoint, timeout=2, trust_env=False) as client:
        while (end := _interruption_time(client)) is None:
            if stopping.wait(POLL_SECONDS):
                return
    notice.touch()
    stopping.wait(end - SPARE_SECONDS - time.time())
    stopping.set()


def _interruption_time(client: httpx.Client) -> float | None:
    """Ask the instance metadata service when the instance will end. Return None if no end is announced."""
    with contextlib.suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
        token = client.put("/latest/api/token", headers={"X-aws-ec2-metadata-token-ttl-seconds": "60"})
        headers = {"X-aws-ec2-metadata-token": token.raise_for_status().text}
        action = client.get("/latest/meta-data/spot/instance-action", headers=headers).raise_for_status().json()
        return datetime.fromisoformat(action["time"]).timestamp()
    return None
