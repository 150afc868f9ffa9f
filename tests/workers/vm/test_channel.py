"""Test the host's end of the channel against an agent that misbehaves."""

import asyncio
import contextlib
import itertools
import json
import socket
import time
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vmsweep.vm_images.guest import frames
from vmsweep.workers.vm import channel
from vmsweep.workers.vm.channel import Channel, ChannelBroken

FULL = frames.MAX_FRAME


def frame(request, last, body, size=None):
    return frames.FRAME.pack(request, last, len(body) if size is None else size) + body


def reply(request, fields=None, payload=b""):
    return b"".join(frames.encode(request, fields or {}, payload))


@contextlib.asynccontextmanager
async def talking_to(agent, patience=60):
    """Yield a channel whose guest is played by `agent`, which is called with a function that sends bytes."""
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)

    async def play():
        with contextlib.suppress(OSError):
            await agent(lambda data: asyncio.get_running_loop().sock_sendall(theirs, data))

    with theirs, contextlib.closing(Channel(ours, patience)) as opened:
        playing = asyncio.ensure_future(play())
        try:
            yield opened
        finally:
            playing.cancel()
            await asyncio.gather(playing, return_exceptions=True)


def ask(opened, max_payload=0):
    return opened.request({"op": "test"}, seconds=0, max_payload=max_payload)


@pytest.fixture
def quick_ticks(monkeypatch):
    monkeypatch.setattr(channel, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(channel, "PING_AFTER_TICKS", 10**9)


@pytest.mark.parametrize(
    ("sent", "detail"),
    [
        (reply(7), "answers no request"),
        (reply(frames.HELLO), "answers no request"),
        (frame(1, True, b"", size=2**32 - 1), "a frame of 4294967295 bytes"),
        (frame(1, False, b""), "a frame of 0 bytes"),
        (frame(1, False, bytes(FULL)) * 9, "too long an answer"),
        (reply(1, {"x": "y" * 70_000}), "too long an answer"),
        (reply(1, payload=bytes(2 * FULL + 1)), "too long an answer"),
        (frame(1, True, b"\0"), "no header"),
        (frame(1, True, b"\0\0\0\x09{}"), "shorter than its header says"),
    ],
    ids=["unasked", "second hello", "huge", "empty", "endless", "long fields", "long payload", "no header", "short"],
)
async def test_a_bad_frame_ends_the_channel(sent, detail):
    async with talking_to(lambda send: send(sent)) as opened:
        with pytest.raises(ChannelBroken, match=detail) as broken:
            await ask(opened, 2 * FULL)
        assert broken.value.kind == "protocol"
        with pytest.raises(ChannelBroken):
            await ask(opened)


async def test_a_second_answer_ends_the_channel():
    async with talking_to(lambda send: send(reply(1) * 2)) as opened:
        with contextlib.suppress(ChannelBroken):
            await ask(opened)
        assert opened.broken.kind == "protocol"


async def test_silence_a_dribble_and_a_guest_that_never_reads_all_meet_the_deadline(quick_ticks):
    async def dribble(send):
        for byte in reply(1, payload=bytes(10_000)):
            await send(bytes([byte]))
            await asyncio.sleep(0.005)

    for agent, payload in [
        (lambda _: asyncio.sleep(0), b""),
        (dribble, b""),
        (lambda _: asyncio.sleep(0), bytes(20 * FULL)),
    ]:
        async with talking_to(agent, patience=0.1) as opened:
            with pytest.raises(ChannelBroken) as broken:
                await opened.request({"op": "test"}, payload, seconds=0, max_payload=FULL)
            assert broken.value.kind == "stalled"


async def test_time_in_which_the_host_is_blocked_does_not_count_against_the_guest(quick_ticks):
    async def agent(send):
        time.sleep(0.5)
        await send(reply(1))

    async with talking_to(agent, patience=0.2) as opened:
        assert await ask(opened) == (b"{}", b"")


async def test_the_answer_to_a_cancelled_request_is_no_fault():
    cancelled = asyncio.Event()

    async def agent(send):
        await cancelled.wait()
        await send(reply(1) + reply(2, {"second": True}))

    async with talking_to(agent) as opened:
        first = asyncio.ensure_future(ask(opened))
        await asyncio.sleep(0)
        first.cancel()
        cancelled.set()
        assert json.loads((await ask(opened))[0]) == {"second": True}


@given(st.lists(st.sampled_from([0, 1, FULL - 7, FULL - 6, FULL - 5, 2 * FULL]), min_size=1, max_size=3), st.integers())
def test_answers_arrive_whole_however_they_are_interleaved_and_cut(sizes, seed):
    random = Random(seed)
    payloads = [random.randbytes(size) for size in sizes]
    queues = [list(frames.encode(number, {}, payload)) for number, payload in enumerate(payloads, 1)]
    stream = b""
    while queues := [queue for queue in queues if queue]:
        stream += random.choice(queues).pop(0)
    cuts = [0, *sorted(random.randrange(len(stream)) for _ in range(5)), len(stream)]

    async def agent(send):
        await asyncio.sleep(0)
        for start, end in itertools.pairwise(cuts):
            await send(stream[start:end])
            await asyncio.sleep(0)

    async def check():
        async with talking_to(agent) as opened:
            return await asyncio.gather(*(ask(opened, 2 * FULL) for _ in payloads))

    assert asyncio.run(check()) == [(b"{}", payload) for payload in payloads]


@given(
    st.lists(
        st.binary(max_size=30) | st.builds(frame, st.integers(0, 2), st.booleans(), st.binary(max_size=30)), max_size=5
    )
)
def test_any_bytes_give_an_answer_within_its_limit_or_end_the_channel(pieces):
    async def check():
        ours, theirs = socket.socketpair()
        with theirs, contextlib.closing(Channel(ours, 60)) as opened:
            theirs.sendall(b"".join(pieces))
            theirs.shutdown(socket.SHUT_WR)
            try:
                return len((await ask(opened, 10))[1]) <= 10
            except ChannelBroken as broken:
                return broken.kind in ("protocol", "closed")

    assert asyncio.run(check())
