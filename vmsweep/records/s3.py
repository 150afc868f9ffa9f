"""A place in an S3 bucket."""

import contextlib
import email.utils
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tenacity

from vmsweep.records.errors import Unavailable

AT_ONCE = 16


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """`what` completes "Cannot"."""
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

    try:
        yield
    except NoCredentialsError:
        raise Unavailable(
            f"Cannot {what}: no AWS credentials were found. Set AWS_PROFILE, or run `aws configure`."
        ) from None
    except (Boto3Error, BotoCoreError, ClientError) as error:
        raise Unavailable(f"Cannot {what}: {error}") from None


def code(error: BaseException) -> str | None:
    """Of an error of AWS's."""
    response: dict[str, dict[str, str]] = getattr(error, "response", None) or {}
    return response.get("Error", {}).get("Code")


def patiently(*codes: str, seconds: int = 60) -> tenacity.Retrying:
    """AWS takes a while to hear of its own changes."""
    retry = tenacity.retry_if_exception(lambda error: code(error) in codes)
    return tenacity.Retrying(
        retry=retry, stop=tenacity.stop_after_delay(seconds), wait=tenacity.wait_fixed(3), reraise=True
    )


class Prefix:
    def __init__(self, url: str, region: str | None = None) -> None:
        self.url, self._region = url, region
        self.bucket, _, self._prefix = url.removeprefix("s3://").partition("/")

    @functools.cached_property
    def client(self) -> Any:
        import boto3
        from botocore.config import Config

        config = Config(max_pool_connections=4 * AT_ONCE, retries={"mode": "standard"}, connect_timeout=10)
        return boto3.Session(region_name=self._region).client("s3", config=config)

    def _at(self, name: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": f"{self._prefix}/{name}"}

    def sizes(self, below: str = "") -> dict[str, int]:
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=self._at(below)["Key"])
        return {
            each["Key"][len(self._prefix) + 1 :]: each["Size"] for page in pages for each in page.get("Contents", [])
        }

    def get(self, name: str) -> tuple[bytes, str] | None:
        """With its ETag."""
        try:
            found = self.client.get_object(**self._at(name))
        except self.client.exceptions.NoSuchKey:
            return None
        return found["Body"].read(), found["ETag"]

    def age(self, name: str) -> float:
        """In seconds, by the service's own clock."""
        found = self.client.head_object(**self._at(name))
        now = email.utils.parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"])
        return float((now - found["LastModified"]).total_seconds())

    def put(self, name: str, data: bytes) -> None:
        self.client.put_object(**self._at(name), Body=data)

    def swap(self, name: str, data: bytes, etag: str | None) -> str | None:
        """Only if it still has this ETag or, with None, does not exist. Returns the new ETag, or None."""
        try:
            condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
            return str(self.client.put_object(**self._at(name), Body=data, **condition)["ETag"])
        except self.client.exceptions.ClientError as error:
            if code(error) in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
                return None
            raise

    def upload(self, name: str, path: Path) -> None:
        """As it is when opened, even if it is replaced or grows meanwhile."""
        from s3transfer.utils import ReadFileChunk

        with path.open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) < 8 << 20:
                self.put(name, file.read())
            else:
                self.client.upload_fileobj(ReadFileChunk(file, size, size), **self._at(name))

    def download(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.incoming")
        with draft.open("wb") as file:
            for chunk in self.client.get_object(**self._at(name))["Body"].iter_chunks(1 << 20):
                file.write(chunk)
        draft.replace(path)
