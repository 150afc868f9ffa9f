"""Make sure that only one driver at a time writes to a sweep in a bucket.

The driver holds a lease, which is a small file that it keeps rewriting with S3's conditional writes. Another driver
takes the lease over only after it has seen the file stay the same for a while, so no two machines' clocks are compared.
"""

import json
import secrets
import time
from collections.abc import Callable

from pydantic import BaseModel, ValidationError

from vmsweep.common.aws.s3 import S3Prefix
from vmsweep.common.errors import InputError

FILE = "lease.json"
RENEW_SECONDS = 10.0
STALE_SECONDS = 90.0  # A lease that has not changed for this long may be taken over.


class LeaseState(BaseModel):
    run: str
    """This is the id of the latest run that wrote to the bucket."""
    held: bool
    beat: int = 0
    """This counts the renewals, so that each one changes the file."""


def read(prefix: S3Prefix) -> tuple[LeaseState, str] | None:
    """Return the lease and its ETag, or None if the bucket has no lease."""
    found = prefix.get(FILE)
    if not found:
        return None
    data, etag = found
    try:
        return LeaseState.model_validate_json(data), etag
    except ValidationError:
        raise InputError(f"{prefix.url}/{FILE} is not vmsweep's. Use another --out.") from None


class Lease:
    def __init__(self, prefix: S3Prefix, note: Callable[[str], None]) -> None:
        """Take the lease. Raise `InputError` if another driver holds it and is still renewing it."""
        self._prefix = prefix
        self._state = LeaseState(run=secrets.token_hex(8), held=True)
        busy = InputError(f"Another vmsweep is running the sweep in {prefix.url}. Wait for it, or use another --out.")
        found = read(prefix)
        self.earlier_run = found[0].run if found else None
        self._etag: str | None = found[1] if found else None
        self._renewed_at = 0.0
        if found and found[0].held:
            note(f"A driver held {prefix.url}. Waiting up to {STALE_SECONDS:g} s, to see whether it is still there.")
            deadline = time.monotonic() + STALE_SECONDS
            while time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 5)
                if read(prefix) != found:
                    raise busy
        if not self.renew():
            raise busy

    @property
    def run(self) -> str:
        return self._state.run

    @property
    def is_fresh(self) -> bool:
        """Tell whether the lease was renewed so recently that no other driver can have taken it."""
        # Unlike the monotonic clock, `time.time` runs on while a laptop sleeps. The last third is a safety margin.
        return time.time() < self._renewed_at + STALE_SECONDS * 2 / 3

    def renew(self, held: bool = True) -> bool:
        """Rewrite the lease, or release it if `held` is false. Return False if another driver has taken it."""
        began = time.time()
        self._state = LeaseState(run=self.run, held=held, beat=self._state.beat + 1)
        data = json.dumps(self._state.model_dump()).encode()
        etag = self._prefix.swap(FILE, data, self._etag)
        if not etag and (found := read(self._prefix)) and found[0].run == self.run:
            # The lease is still ours. An earlier write succeeded, but its answer with the new ETag was lost.
            etag = self._prefix.swap(FILE, data, found[1])
        if etag:
            self._etag = etag
        self._renewed_at = began if etag else 0.0
        return bool(etag)
