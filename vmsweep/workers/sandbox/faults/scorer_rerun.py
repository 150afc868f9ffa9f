"""Repeat a set-up's and a scorer's requests in a fresh VM, to see where they connect when no agent has been there."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from vmsweep.common.errors import InputError
from vmsweep.contracts.network_policy import NarrowedPolicy
from vmsweep.records.sandbox.network import NetworkAttempt
from vmsweep.records.sandbox.stack import Stack
from vmsweep.workers.sandbox.request_journal import SandboxRequest
from vmsweep.workers.sandbox.shared_state import SharedState
from vmsweep.workers.vm import network_filter
from vmsweep.workers.vm.errors import GuestFailed, GuestRefused, VmLost
from vmsweep.workers.vm.machine import Vm
from vmsweep.workers.vm.replies import ExecReply

# A command may wait for ever for something that only the agent would have started. So it gets a multiple of the
# time that it first took, and some more, which is stretched for the VM's speed.
TIME_MULTIPLE = 3
SPARE_SECONDS = 30


@dataclass(frozen=True)
class ScorerRerun:
    """A rerun starts a fresh VM from a sample's snapshot, under the sample's network policy."""

    shared: SharedState
    stack: Stack
    policy: NarrowedPolicy
    time_factor: float

    async def attempts(
        self, setup: Sequence[SandboxRequest], scoring: Sequence[SandboxRequest]
    ) -> list[NetworkAttempt] | None:
        """Return the network attempts of the scoring requests, or None if the requests could not all be repeated."""
        log: list[NetworkAttempt] = []
        try:
            async with (
                self.shared.snapshot(self.stack) as snapshot,
                snapshot.clone() as vm,
                network_filter.filtering(vm, self.policy, log),
            ):
                for request in setup:
                    await self._repeat(vm, request, log)
                setup_attempts = len(log)
                for request in scoring:
                    await self._repeat(vm, request, log)
                return log[setup_attempts:]
        except (VmLost, GuestFailed, InputError, OSError):
            return None

    async def _repeat(self, vm: Vm, request: SandboxRequest, log: list[NetworkAttempt]) -> None:
        """Send one request again. Raise `TimeoutError` if a command had to be ended before its own timeout."""
        options = dict(request.options)
        if "timeout" in options:
            patience = TIME_MULTIPLE * request.seconds + SPARE_SECONDS * self.time_factor
            options["timeout"] = min(options["timeout"], patience)
        with contextlib.suppress(GuestRefused):  # For example, a file that the agent made is missing here.
            reply, _ = await vm.ask(request.op, request.shape, request.payload, service=request.service, **options)
            if isinstance(reply, ExecReply):
                network_filter.record_attempts(reply.attempts, self.policy, log)
                if reply.timed_out and options != request.options:
                    raise TimeoutError
