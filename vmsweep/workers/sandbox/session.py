"""Own one sample's VM, and send it the sample's requests. A failure is passed to `faults/fault_recorder.py`."""

import asyncio
import contextlib
import itertools
import sys
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, Self

from inspect_ai.util import SandboxUnavailableError

from vmsweep.common.errors import InputError
from vmsweep.contracts.network_policy import NarrowedPolicy, NetworkPolicy
from vmsweep.contracts.workspace import SETTING_UP, WATCHED
from vmsweep.records.events import Activity
from vmsweep.records.sandbox.agent_program import AgentProgram, WantedAgent
from vmsweep.records.sandbox.network import NetworkAttempt
from vmsweep.records.sandbox.sample_record import SandboxRecord
from vmsweep.records.sandbox.stack import Stack
from vmsweep.vm_images.images import pinning
from vmsweep.workers.context import job_context
from vmsweep.workers.density import episode_clocks
from vmsweep.workers.replay import outside_effects, prefix_vm
from vmsweep.workers.replay.prefix_vm import PrefixVm
from vmsweep.workers.sandbox import final_files
from vmsweep.workers.sandbox.faults import damage, network_blame
from vmsweep.workers.sandbox.faults.fault_recorder import FaultRecorder
from vmsweep.workers.sandbox.faults.scorer_rerun import ScorerRerun
from vmsweep.workers.sandbox.request_journal import RequestJournal, SandboxRequest
from vmsweep.workers.sandbox.shared_state import SharedState
from vmsweep.workers.sandbox.shells.session_shells import SessionShells
from vmsweep.workers.sandbox.tools import agent_disks
from vmsweep.workers.sandbox.tools.agent_disks import AgentDisks
from vmsweep.workers.vm import accelerator, network_filter
from vmsweep.workers.vm.errors import GuestFailed, GuestRefused, VmLost, VmMoved
from vmsweep.workers.vm.machine import Vm
from vmsweep.workers.vm.replies import (
    CountReply,
    ExecReply,
    GuestHealth,
    GuestReply,
    ReplyT,
    ReplyWithAttempts,
    ReplyWithLimits,
)


class Session:
    """A session sends one sample's requests to its VM, and keeps the sandbox's record. Make one with `open`."""

    def __init__(
        self,
        *,
        vm: Vm,
        services: list[str],
        had_shell: bool,
        record: SandboxRecord,
        owned: contextlib.AsyncExitStack,
        shared: SharedState,
        stack: Stack,
        policy: NetworkPolicy,
        first: "Session | None",
        narrowed: NarrowedPolicy,
        connections: list[NetworkAttempt],
        agents: AgentDisks,
        first_agent_lun: int,
        prefix: PrefixVm | None,
    ) -> None:
        self._prefix = prefix
        """This takes the requests of a branch that may share its prefix, until that prefix has ended."""
        self._is_ready = asyncio.Event()
        """This is clear while the VM is being saved, and replaced by a clone."""
        self._is_ready.set()
        self._filtering = contextlib.AsyncExitStack()
        self._task_requests = 0
        """This many requests of the task's own set-up or verifier are under way."""
        self._agents = agents
        self._first_agent_lun = first_agent_lun
        self.journal = RequestJournal(connections)
        self._connections = connections
        self.narrowed = narrowed
        self.vm = vm
        self.first = first
        """If this session holds a sample's second VM, `first` is the sample's own session."""
        self.shells = SessionShells(self, owned)
        self.requests = 0
        self.kept: bytes | None = None
        """The task has asked, through `Workspace.keep`, for these changes to be sent to the driver."""
        self.spared = final_files.Spared()
        self._final_files: bytes | None = None
        self.services = services
        self.record = record
        # The guest gives the number 1 to a command that has none.
        self.command_numbers: Iterator[int] = itertools.count(2)
        self._had_shell = had_shell
        self._owned = owned
        self._shared = shared
        self._stack = stack
        self._policy = policy
        self._closed = False
        self._job = job_context.current()
        self._faults: FaultRecorder = FaultRecorder(record, first._faults if first else None)

    @classmethod
    async def open(
        cls,
        shared: SharedState,
        stack: Stack,
        policy: NetworkPolicy,
        first: "Session | None" = None,
        recorded: bool = True,
        second: str | None = None,
        programs: Mapping[WantedAgent, AgentProgram] | None = None,
    ) -> Self:
        """Start a VM from the stack's snapshot, with its network filtered by the policy.

        For a sample's second VM, `first` is the sample's own session. With `recorded`, the second VM's network attempts
        go into the record of `first`. With `second`, it runs the stack's second VM of that name. The VM gets
        the disks of these coding agents' `programs`.
        """

        def image_or_vm() -> Activity:
            return "VM" if all(map(pinning.is_cached, stack.images.values())) else "image"

        async with contextlib.AsyncExitStack() as owned:
            with job_context.waiting_for("VM", refine=image_or_vm):
                snapshot = await owned.enter_async_context(shared.snapshot(stack, second))
                agents = await owned.enter_async_context(agent_disks.in_use(programs or {}))
                prefix = None if first or programs else await prefix_vm.for_current_job(snapshot, shared.lend, owned)
                vm = prefix.vm if prefix else await owned.enter_async_context(snapshot.clone(agents.paths))
            chosen = snapshot.hardware.accelerator
            record = SandboxRecord(
                accelerator=chosen,
                time_factor=accelerator.time_factor(chosen),
                images=stack.digests,
                network=str(policy),
                size=snapshot.hardware.size,
            )
            connections = (first.record if first and recorded else record).connections
            allowed = stack.of_one_vm(second).allowed
            narrowed = NarrowedPolicy(policy, NetworkPolicy.parse(allowed) if allowed else None)
            session = cls(
                vm=vm,
                services=snapshot.services,
                had_shell=snapshot.has_shell,
                record=record,
                owned=contextlib.AsyncExitStack(),
                shared=shared,
                stack=stack,
                policy=policy,
                first=first,
                narrowed=narrowed,
                connections=connections,
                agents=agents,
                first_agent_lun=snapshot.first_further_lun,
                prefix=prefix,
            )
            await owned.enter_async_context(session._filtering)
            await session._start_filtering()
            if not first:
                if session._job and session._job.replayer:
                    session._job.replayer.sandbox = session
                await owned.enter_async_context(session.shells.listening())
                job_context.note_address(session.shells.address)
            session._owned.push_async_exit(owned.pop_all())
            return session

    async def _start_filtering(self) -> None:
        veto = None if self.first else self._is_repeated_write
        await self._filtering.enter_async_context(
            network_filter.filtering(self.vm, self.narrowed, self._connections, veto)
        )

    def _is_repeated_write(self, host: str, sent: bytes) -> bool:
        """Tell whether a replayed turn is about to write to this host. The task's own commands may always do so."""
        if not (self._job and self._job.replayer and self._job.replayer.is_repeating) or self._task_requests:
            return False
        may_have_login = bool(self._job.job.spec.pass_env)
        return outside_effects.may_write(host, sent, may_have_login) and self._job.replayer.refuses_write(host)

    async def count_processes(self) -> int:
        """Return how many processes the sandbox's commands have left running. A clone's have already had their time."""
        if self._prefix and self._prefix.is_following:
            return 0
        with contextlib.suppress(VmLost, GuestFailed, GuestRefused):  # The solver's next request reports the failure.
            return (await self.vm.ask("count_processes", CountReply))[0].count
        return 0

    async def leave_prefix(self, is_complete: bool) -> None:
        """End a branch's prefix. If other branches are to share it, save the VM and go on in a clone."""
        prefix, self._prefix = self._prefix, None
        if prefix is None:
            return
        prefix.stop_following(self._connections)
        if self.record.broke or self.record.lost or not is_complete or not prefix.can_save():
            prefix.rule_out()
            return
        self._is_ready.clear()
        try:
            await self._filtering.aclose()
            with job_context.waiting_for("VM"):
                await prefix.save(self._connections)
            self.vm = prefix.vm
            await self._start_filtering()
        except (VmLost, GuestFailed, GuestRefused, OSError) as error:
            self._faults.record_loss(f"it could not be saved at the branch point: {error}")
            raise VmLost(self.record.lost) from None
        finally:
            self._is_ready.set()

    def keep_prefix_private(self) -> None:
        """Keep other branches from sharing this VM's prefix, because no tape can stand in for what has happened."""
        if self._prefix:
            self._prefix.rule_out()

    @contextlib.asynccontextmanager
    async def fresh_copy(self, recorded: bool = True, second: str | None = None) -> AsyncIterator["Session"]:
        """Open another VM of the same stack. If that VM is lost, the sample's own counts as lost too."""
        try:
            with outside_effects.our_work():
                other = await Session.open(self._shared, self._stack, self._policy, self, recorded, second)
        except (VmLost, InputError) as error:  # An input error says that the VM's image or services cannot be had.
            self._faults.record_loss(str(error))
            raise
        async with other._owned:
            yield other

    def note_touch(self) -> None:
        """Record that the user has opened or closed a shell in the sandbox, and so may have changed its files."""
        self.record.touched = True
        self.requests += 1
        self._faults.publish()
        self.keep_prefix_private()

    async def mount_agent(self, wanted: WantedAgent, service: str) -> str | None:
        """Mount an agent's disk in a service, and return its program's path. Return None if the VM has no such disk."""
        if not (program := self._agents.programs.get(wanted)):
            return None
        if (service, program) not in self._agents.mounted:
            lun = self._first_agent_lun + list(self._agents.programs).index(wanted)
            # The request is kept out of the journal, since a VM that repeats the set-up has no agent's disk.
            await self.ask("mount", GuestReply, service, is_poll=True, lun=lun, folder=agent_disks.mount_point(program))
            self._agents.mounted.add((service, program))
            self.record.agents[program.name] = program.version
        return agent_disks.executable(program)

    def note_agent_request(self) -> None:
        """Record that the agent has started, unless the current request is part of the task's set-up."""
        if not self.record.agent_started and not SETTING_UP.get():
            self.record.agent_started = True
            job_context.enter_stage("agent")
            self._faults.publish()

    async def ask(
        self,
        op: str,
        shape: type[ReplyT],
        service: str,
        payload: bytes = b"",
        is_poll: bool = False,
        is_inspects_setup: bool = False,
        **options: Any,
    ) -> tuple[ReplyT, bytes]:
        """Send the guest a request about one service, and return the reply and its payload.

        Inspect turns `SandboxUnavailableError` into a tool message and goes on to score the sample, so only
        what the agent brought about is raised as that. Our own failure is a `VmLost`, which ends the sample.

        A request that `is_poll` is nobody's work: it is not counted, kept in the journal, or shown as a command.
        """
        await self._is_ready.wait()
        if is_poll or op == "piped":  # The solver is talking to a running program.
            self.keep_prefix_private()
        try:
            with self.vm.seat.on_hold(episode_clocks.stopped) if self.vm.seat else contextlib.nullcontext():
                if is_poll:
                    reply, data = await self.vm.ask(op, shape, payload, service=service, **options)
                    if isinstance(reply, ReplyWithAttempts):
                        network_filter.record_attempts(reply.attempts, self.narrowed, self._connections)
                else:
                    request = SandboxRequest(op, shape, service, payload, options)
                    reply, data = await self._ask_for_work(request, shape, is_inspects_setup)
            if isinstance(reply, ReplyWithLimits) and (cause := damage.default_limit_reached(reply, self._stack)):
                raise VmLost(cause)
            return reply, data
        except VmLost as error:
            self._faults.record_loss(str(error))
            raise
        except GuestFailed as error:
            raise self._faults.record_breakage(str(error)) from None
        except GuestRefused as refusal:
            if refusal.kind == "stopped" and service != self.services[0]:
                raise SandboxUnavailableError(f"The sandbox is not running: {refusal}.") from None
            if refusal.kind == "stopped":
                raise self._faults.record_breakage("its container stopped") from None
            raise

    def tell(self, op: str, seconds: float = 0, **fields: Any) -> None:
        """Send the guest a request and do not wait for its reply, so that even a cancelled caller can clean up."""
        self.keep_prefix_private()  # A command has been cut off.
        if not self.vm.channel.broken:
            self.vm.channel.post({"op": op, **fields}, seconds=seconds)

    async def _ask_for_work(
        self, request: SandboxRequest, shape: type[ReplyT], is_inspects_setup: bool
    ) -> tuple[ReplyT, bytes]:
        self.requests += 1
        began = time.monotonic()
        self.journal.begin(request, self.record.agent_started)
        self.record.last_request_failed = True
        fields = {"service": request.service, **request.options}
        is_the_tasks = SETTING_UP.get() or WATCHED.get() is not None
        self._task_requests += is_the_tasks
        try:
            with job_context.waiting_for("command"):
                if self._prefix:
                    reply, data = await self._prefix.ask(request.op, shape, request.payload, fields, is_inspects_setup)
                else:
                    reply, data = await self.vm.ask(request.op, shape, request.payload, **fields)
        finally:
            self._task_requests -= is_the_tasks
        request.failed = isinstance(reply, ExecReply) and reply.code != 0
        self.record.last_request_failed = request.failed
        request.seconds = time.monotonic() - began
        if isinstance(reply, ReplyWithAttempts):
            network_filter.record_attempts(reply.attempts, self.narrowed, self._connections)
            self.journal.take_attempts(request)
        return reply, data

    async def keep_final_files(self) -> None:
        """Take the episode's final files from the VM. `close` puts them in the job's result."""
        record = self.record
        if record.broke or record.lost:
            record.files = "lost"
        else:
            record.files, self._final_files = await final_files.take(
                self.vm, self.services, self.spared, record.time_factor
            )
            record.files_bytes = len(self._final_files or b"")

    async def close(self, interrupted: bool) -> None:
        """Destroy the VM, and fail the sample if its score cannot stand.

        Raises `VmLost` if a request was lost, since a solver may have swallowed that. Raises `CutOff` if the task's
        set-up or scorer failed for lack of the network.
        """
        if self._closed:
            return
        self._closed = True
        # When a sample's own set-up script fails, Inspect cleans up as if interrupted, while it handles that error.
        setup_error = sys.exception() if interrupted and not self.record.agent_started else None
        async with self._owned:
            if self.record.agent_started and not interrupted:
                await self._check_health()
        if self.vm.seat and (scarce := self.vm.seat.tenant.moved_for) and not interrupted:
            self._faults.record_loss(str(VmMoved(scarce)))  # Its files are gone.
        self.record.paused_seconds = round(self.vm.held_seconds, 1)
        self.record.scorers_in_sandbox = sorted(self.journal.scorers)
        if isinstance(setup_error, Exception) and not self.record.lost:
            self.record.cut_off = network_blame.explain_failed_setup(self.journal, str(setup_error))
        elif not interrupted:
            rerun = ScorerRerun(self._shared, self._stack, self.narrowed, self.record.time_factor)
            self.record.cut_off = await network_blame.explain_sample(self.journal, self.record, rerun)
        if self._job and not interrupted:
            self._job.result.changes = self.kept
            self._job.result.files = self._final_files
        self._faults.conclude(interrupted)

    async def _check_health(self) -> None:
        """Ask the guest what state the agent has left the sandbox in, and record any damage."""
        try:
            health, _ = await self.vm.ask("health", GuestHealth, service=self.services[0])
        except VmLost:
            return  # If the loss made a request fail, that is already recorded. Otherwise the sample stands.
        except (GuestFailed, GuestRefused) as error:
            self._faults.record_breakage(str(error))
            return
        network_filter.record_attempts(health.attempts, self.narrowed, self._connections)
        health.no_shell &= self._had_shell
        self._faults.take_health(health, self._stack)
