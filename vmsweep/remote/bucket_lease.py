"""One driver to a bucket's sweep, by conditional writes. No two machines' clocks are compared."""

import json
import secrets
import time
from collections.abc import Callable

from pydantic import BaseModel, ValidationError

from vmsweep.common.aws.s3 import S3Prefix
from vmsweep.common.errors import InputError

FILE = "lease.json"
RENEW_SECONDS = 10.0
STALE_SECONDS = 90.0


class LeaseState(BaseModel):
    run: str
    """The latest that wrote here."""
    held: bool
    beat: int = 0


def read(place: S3Prefix) -> tuple[LeaseState, str] | None:
    try:
        found = place.get(FILE)
        return found and (LeaseState.model_validate_json(found[0]), found[1])
    except ValidationError:
        raise InputError(f"{place.url}/{FILE} is not vmsweep's. Use another --out.") from None


class Lease:
    def __init__(self, place: S3Prefix, note: Callable[[str], None]) -> None:
        self._place, self._state = place, LeaseState(run=secrets.token_hex(8), held=True)
        busy = InputError(f"Another vmsweep is running the sweep in {place.url}. Wait for it, or use another --out.")
        found = read(place)
        self.earlier = found[0].run if found else None
        self._etag: str | None = found[1] if found else None
        self._renewed = 0.0
        if found and found[0].held:
            note(f"A driver held {place.url}. Waiting up to {STALE_SECONDS:g} s, to see whether it is still there.")
            deadline = time.monotonic() + STALE_SECONDS
            while time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 5)
                if read(place) != found:
                    raise busy
        if not self.renew():
            raise busy

    @property
    def run(self) -> str:
        return self._state.run

    @property
    def is_fresh(self) -> bool:
        """Nobody else can have taken it yet."""
        return time.time() < self._renewed + STALE_SECONDS * 2 / 3  # this clock also runs while a laptop sleeps

    def renew(self, held: bool = True) -> bool:
        """False if another driver has it."""
        began = time.time()
        self._state = LeaseState(run=self.run, held=held, beat=self._state.beat + 1)
        etag = self._place.swap(FILE, json.dumps(self._state.model_dump()).encode(), self._etag)
        if not etag and (found := read(self._place)) and found[0].run == self.run:  # an answer was lost
            etag = self._place.swap(FILE, json.dumps(self._state.model_dump()).encode(), found[1])
        if etag:
            self._etag = etag
        self._renewed = began if etag else 0.0
        return bool(etag)
