"""Test downloads from a stand-in for S3 whose answers break off."""

import base64
import os
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import urllib3

from tests.support.common import http_server
from vmsweep.cluster.aws import launch_config
from vmsweep.common.aws import s3
from vmsweep.common.errors import Unavailable

CONTENT = os.urandom(3 << 20)


def whole(content=CONTENT, etag='"1"'):
    checksum = base64.b64encode(zlib.crc32(content).to_bytes(4)).decode()
    return 200, {"ETag": etag, "Content-Length": len(content), "x-amz-checksum-crc32": checksum}, content


def cut(answer):
    status, headers, content = answer
    return status, headers, content[: len(content) // 2]


def garbled(answer):
    status, headers, content = answer
    return status, headers, content[::-1]


@pytest.fixture
def answers(monkeypatch):
    """Serve S3's API from a list that the test fills. Each GET takes the first answer that is left in the list."""
    left = []
    monkeypatch.setattr(s3, "BODY_WAIT_SECONDS", 0)
    with http_server(lambda request, body: whole() if request.command == "HEAD" else left.pop(0)) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        yield left
    assert left == []


@pytest.fixture
def prefix(answers):
    return s3.S3Prefix("s3://ours/a")


@pytest.mark.parametrize("damage", [cut, garbled])
def test_a_broken_body_is_read_again(prefix, answers, damage):
    answers += [damage(whole()), damage(whole()), whole()] * 2
    assert prefix.get("x") == (CONTENT, '"1"')
    prefix.download("x", Path("out/x"))
    assert (os.listdir("out"), Path("out/x").read_bytes()) == (["x"], CONTENT)


@pytest.mark.parametrize(
    "error", [urllib3.exceptions.SSLError("bad record mac"), urllib3.exceptions.ReadTimeoutError(None, "x", "Silent.")]
)
def test_a_body_that_stalls_or_whose_tls_fails_is_read_again(prefix, answers, monkeypatch, error):
    errors, read = [error], urllib3.HTTPResponse.read

    def fail_once(*arguments, **options):
        if errors:
            raise errors.pop()
        return read(*arguments, **options)

    monkeypatch.setattr(urllib3.HTTPResponse, "read", fail_once)
    answers += [whole(b"small"), whole(b"small")]
    assert prefix.get("x") == (b"small", '"1"')


def test_an_object_that_is_replaced_between_attempts_is_not_mixed_with_the_old_one(prefix, answers):
    answers += [cut(whole()), whole(b"new", '"2"')] * 2
    assert prefix.get("x") == (b"new", '"2"')
    prefix.download("x", Path("x"))
    assert Path("x").read_bytes() == b"new"


def test_a_body_that_always_breaks_is_an_error_and_leaves_the_old_file(prefix, answers):
    answers += [cut(whole())] * s3.BODY_ATTEMPTS
    Path("x").write_text("old")
    with pytest.raises(Unavailable, match="The download of s3://ours/a/x keeps breaking off"):
        prefix.download("x", Path("x"))
    assert (os.listdir(), Path("x").read_text()) == (["x"], "old")


def test_a_missing_or_forbidden_object_is_asked_for_once(prefix, answers):
    answers += [(404, {}, b"<Error><Code>NoSuchKey</Code></Error>"), (403, {}, b"<Error><Code>Denied</Code></Error>")]
    assert prefix.get("x") is None
    with pytest.raises(Unavailable, match="Denied"), s3.explain_errors("read x"):
        prefix.get("x")


def test_a_broken_listing_is_read_again(prefix, answers):
    listing = b"<ListBucketResult><Contents><Key>a/x</Key><Size>3</Size></Contents></ListBucketResult>"
    answers += [cut(whole(listing)), whole(listing)]
    assert prefix.sizes() == {"x": 3}


@pytest.mark.slow
def test_a_new_node_downloads_its_software_again_after_boto3_has_given_up(answers):
    answers += [cut(whole())] * 5 + [whole()]
    functions, _, last = (Path(launch_config.__file__).parent / "start-node.sh").read_text().strip().rpartition("\n")
    assert last.startswith("(serve)")
    script = f"{functions}\nset -eu; region=us-west-2 bucket=ours; fetch_kit kit.zip"
    # Debian's boto3 has no awscrt.
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "BOTO_DISABLE_CRT": "true"}
    subprocess.run(["bash", "-c", script], env=os.environ | environment, check=True, capture_output=True)
    assert Path("kit.zip").read_bytes() == CONTENT
