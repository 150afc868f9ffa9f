"""Read and write the objects under a prefix of an S3 bucket, and handle the errors of AWS calls."""

import contextlib
import email.utils
import functools
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import tenacity

from vmsweep.common import atomic
from vmsweep.common.aws import aws_login
from vmsweep.common.errors import Unavailable

PARALLEL_TRANSFERS = 16  # A caller may run this many transfers in parallel.
BODY_ATTEMPTS = 6
BODY_WAIT_SECONDS = 0.25  # This is the wait before the second attempt. Each further wait is twice as long.
MULTIPART_BYTES = 8 << 20  # A file of at least this size is uploaded in parts.


class _BrokenBody(Unavailable):
    """S3 began to send an object, but the object did not arrive whole."""


@contextlib.contextmanager
def explain_errors(what: str) -> Iterator[None]:
    """Turn an AWS error in the block into `Unavailable`, with a message that begins "Cannot {what}"."""
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

    try:
        yield
    except NoCredentialsError:
        raise Unavailable(
            f"Cannot {what}: no AWS credentials were found. Run `aws login` or `aws configure`, or set AWS_PROFILE."
        ) from None
    except (Boto3Error, BotoCoreError, ClientError) as error:
        raise Unavailable(f"Cannot {what}: {error}") from None


def error_code(error: BaseException) -> str | None:
    """Return the code of an AWS error, such as "NoSuchKey", or None for any other error."""
    response: dict[str, dict[str, str]] = getattr(error, "response", None) or {}
    return response.get("Error", {}).get("Code")


def retry_on(*codes: str, seconds: int = 60) -> tenacity.Retrying:
    """Return a retrier for errors with these codes. AWS takes a while to see the resources that it has just changed."""
    retry = tenacity.retry_if_exception(lambda error: error_code(error) in codes)
    return tenacity.Retrying(
        retry=retry, stop=tenacity.stop_after_delay(seconds), wait=tenacity.wait_fixed(3), reraise=True
    )


class S3Prefix:
    """The objects under one `s3://bucket/prefix` URL. Methods take object names that are relative to the prefix."""

    def __init__(self, url: str, region: str | None = None) -> None:
        self.url = url
        self._region = region
        self.bucket, _, self._prefix = url.removeprefix("s3://").partition("/")

    @functools.cached_property
    def client(self) -> Any:
        from botocore.config import Config

        config = Config(max_pool_connections=4 * PARALLEL_TRANSFERS, retries={"mode": "standard"}, connect_timeout=10)
        return aws_login.session().client("s3", self._region or aws_login.configured_region(), config=config)

    def _location(self, name: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": f"{self._prefix}/{name}"}

    def sizes(self, below: str = "") -> dict[str, int]:
        """Return the size in bytes of each object whose name starts with `below`."""
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.bucket, Prefix=self._location(below)["Key"]
        )
        return {
            each["Key"][len(self._prefix) + 1 :]: each["Size"] for page in pages for each in page.get("Contents", [])
        }

    def get(self, name: str) -> tuple[bytes, str] | None:
        """Return an object's content and its ETag, or None if there is no such object."""
        content = io.BytesIO()
        try:
            etag = self._read(name, content)
        except self.client.exceptions.NoSuchKey:
            return None
        return content.getvalue(), etag

    def age(self, name: str) -> float:
        """Return the seconds since an object was last written, by S3's own clock."""
        found = self.client.head_object(**self._location(name))
        now = email.utils.parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"])
        return float((now - found["LastModified"]).total_seconds())

    def put(self, name: str, data: bytes) -> None:
        self.client.put_object(**self._location(name), Body=data)

    def swap(self, name: str, data: bytes, etag: str | None) -> str | None:
        """Write an object only if it still has this ETag or, if `etag` is None, only if it does not exist.

        Return the new ETag, or None if the condition did not hold.
        """
        try:
            condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
            return str(self.client.put_object(**self._location(name), Body=data, **condition)["ETag"])
        except self.client.exceptions.ClientError as error:
            if error_code(error) in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
                return None
            raise

    def upload(self, name: str, path: Path) -> None:
        """Upload a file as it is when opened, even if it is replaced or grows during the upload."""
        # boto3's upload_fileobj may choose awscrt's own S3 client, which does not keep our client's settings.
        from s3transfer.manager import TransferManager
        from s3transfer.utils import ReadFileChunk

        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size < MULTIPART_BYTES:
                self.put(name, file.read())
            else:
                with TransferManager(self.client) as manager:
                    manager.upload(ReadFileChunk(file, size, size), self.bucket, self._location(name)["Key"]).result()

    def download(self, name: str, path: Path) -> None:
        """Copy an object to `path`, which changes only when the whole object has arrived."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(path, sync=False) as draft, draft.open("wb") as file:
            self._read(name, file)

    def _read(self, name: str, file: IO[bytes]) -> str:
        """Fill `file` with an object, and return its ETag. botocore repeats a failed request, but not a broken body."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_BrokenBody),
            stop=tenacity.stop_after_attempt(BODY_ATTEMPTS),
            wait=tenacity.wait_exponential(BODY_WAIT_SECONDS),
            reraise=True,
        )
        return retrying(self._read_once, name, file)

    def _read_once(self, name: str, file: IO[bytes]) -> str:
        """Read from the first byte, since the object may have been replaced, and its checksum covers all of it."""
        from botocore.exceptions import BotoCoreError
        from urllib3.exceptions import HTTPError

        file.seek(0)
        file.truncate()
        found = self.client.get_object(**self._location(name))
        with contextlib.closing(found["Body"]) as body:
            try:
                for chunk in body.iter_chunks(1 << 20):
                    file.write(chunk)
            except (BotoCoreError, HTTPError) as error:  # botocore lets urllib3's error for broken TLS through
                raise _BrokenBody(f"The download of {self.url}/{name} keeps breaking off: {error}") from None
        return str(found["ETag"])
