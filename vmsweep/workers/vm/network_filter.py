"""The network filter. It makes, from the host, those of a guest's TCP connections that the policy allows."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterable

import psutil

from vmsweep.records import events
from vmsweep.records.sandbox.network import NODE, Address, NarrowedPolicy, NetworkAttempt, as_address
from vmsweep.workers.vm.errors import GuestFailed, GuestRefused, VmLost
from vmsweep.workers.vm.machine import Vm
from vmsweep.workers.vm.replies import Accepted, Attempted, Flow, GuestReply

MAX_CONNECTIONS = 10_000  # per VM; after that it has no network
MAX_OPEN = 64
CONNECT_SECONDS = 30
CHUNK_BYTES = 192 * 1024
# A quiet connection is no fault, so these requests may wait; the channel's pings still find a stalled guest.
WAIT_SECONDS = 7 * 24 * 3600


@contextlib.asynccontextmanager
async def filtering(vm: Vm, policy: NarrowedPolicy, log: list[NetworkAttempt]) -> AsyncIterator[None]:
    """With a closed policy the host never asks the guest for a connection, so there is no way out at all."""
    if policy.run.closed:
        yield
        return
    serving = asyncio.ensure_future(_serve(vm, policy, log))
    try:
        yield
    finally:
        serving.cancel()
        await asyncio.gather(serving, return_exceptions=True)


def record_attempts(attempts: Iterable[Attempted], policy: NarrowedPolicy, log: list[NetworkAttempt]) -> None:
    """Add the attempts that a guest has reported to its log. The host neither looks them up nor connects."""
    for attempt in attempts:
        if len(log) < MAX_CONNECTIONS:
            problem = policy.host_refusal(attempt.host, attempt.port)
            allowed = problem is None
            log.append(
                NetworkAttempt(
                    time=events.now(), host=attempt.host, port=attempt.port, allowed=allowed, problem=problem
                )
            )


async def _serve(vm: Vm, policy: NarrowedPolicy, log: list[NetworkAttempt]) -> None:
    room = asyncio.Semaphore(MAX_OPEN)
    async with asyncio.TaskGroup() as relays:
        # A failed VM is reported by its owner's next request.
        with contextlib.suppress(VmLost, GuestFailed, GuestRefused):
            while len(log) < MAX_CONNECTIONS:
                await room.acquire()
                asked, _ = await vm.ask("accept", Accepted, seconds=WAIT_SECONDS)
                log.append(NetworkAttempt(time=events.now(), host=asked.host, port=asked.port, allowed=False))
                relay = relays.create_task(_relay(vm, asked, policy, log[-1]))
                relay.add_done_callback(lambda _: room.release())


async def _relay(vm: Vm, asked: Accepted, policy: NarrowedPolicy, record: NetworkAttempt) -> None:
    with contextlib.suppress(VmLost, GuestFailed, GuestRefused):
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                outside = await _connect(policy, asked.port, record)
            if outside:
                with outside:
                    await _carry(vm, asked.connection, outside, record)
        except OSError as error:
            record.problem, record.unreachable = error.strerror or type(error).__name__, not record.bytes_received
        await vm.ask("close", GuestReply, connection=asked.connection, reset=record.problem is not None)


async def _connect(policy: NarrowedPolicy, port: int, record: NetworkAttempt) -> socket.socket | None:
    record.problem = policy.host_refusal(record.host, port)
    if record.problem:
        return None
    # This stands if the program gives up, and its episode is judged, before the attempt has an outcome.
    record.problem, record.unreachable = "it did not answer in time", True
    found = await resolve(record.host)
    own = own_addresses()
    refusals = {address: policy.run.address_refusal(address, port, own) for address in found}
    allowed = [address for address, refusal in refusals.items() if refusal is None]
    if not allowed:
        record.problem, record.unreachable = refusals[found[0]], False
        return None
    record.allowed = True
    for address in allowed:
        # To the very address that was checked: a second look-up could give another.
        with contextlib.ExitStack() as attempt:
            try:
                outside = attempt.enter_context(
                    socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET)
                )
                outside.setblocking(False)
                record.address = str(address)
                await asyncio.get_running_loop().sock_connect(outside, (record.address, port))
            except OSError:
                if address == allowed[-1]:
                    raise
            else:
                attempt.pop_all()
                record.problem, record.unreachable = None, False
                return outside
    return None


async def resolve(host: str) -> list[Address]:
    if address := as_address("127.0.0.1" if host == NODE else host):
        return [address]
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [address for *_, place in found if (address := as_address(str(place[0])))]


def own_addresses() -> set[Address]:
    texts = (entry.address.partition("%")[0] for entries in psutil.net_if_addrs().values() for entry in entries)
    return {address for text in texts if (address := as_address(text))}


async def _carry(vm: Vm, number: int, outside: socket.socket, record: NetworkAttempt) -> None:
    """Until both sides have finished sending, or either has gone. One chunk each way is held at a time."""
    loop, one_side_finished = asyncio.get_running_loop(), asyncio.Event()

    async def outward() -> None:
        while True:
            flow, data = await vm.ask(
                "receive", Flow, seconds=WAIT_SECONDS, max_payload=CHUNK_BYTES, connection=number, size=CHUNK_BYTES
            )
            if flow.closed:
                raise EOFError
            if not data:
                one_side_finished.set()
                with contextlib.suppress(OSError):  # the server has closed already
                    outside.shutdown(socket.SHUT_WR)
                return
            await loop.sock_sendall(outside, data)
            record.bytes_sent += len(data)

    async def inward() -> None:
        while True:
            data = await loop.sock_recv(outside, CHUNK_BYTES)
            record.bytes_received += len(data)
            if not data:
                one_side_finished.set()
            if (await vm.ask("send", Flow, data, seconds=WAIT_SECONDS, connection=number))[0].closed:
                raise EOFError
            if not data:
                return

    try:
        async with asyncio.TaskGroup() as both:
            both.create_task(outward())
            both.create_task(inward())
    except ExceptionGroup as ended:
        error = ended.exceptions[0]
        # Many servers end a finished exchange with a reset. That is no broken connection, and must spoil no episode.
        was_finished = isinstance(error, ConnectionError) and one_side_finished.is_set() and record.bytes_received
        if not isinstance(error, EOFError) and not was_finished:
            raise error from None
