"""Implement Inspect's sandbox interface, and vmsweep's `Workspace` on top of it, by requests to a sample's VM."""

import asyncio
import contextlib
import os
import shlex
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel
from rich.markup import escape

from vmsweep.common.errors import InputError
from vmsweep.compose.stacks import CONFIG_FILES
from vmsweep.compose.variables import Variables, from_host
from vmsweep.contracts.composition import Composition
from vmsweep.contracts.network_policy import NetworkPolicy
from vmsweep.contracts.workspace import (
    MAX_CHANGES_BYTES,
    SETTING_UP,
    FileInspector,
    PipedCommand,
    PrivateFolder,
    Workspace,
)
from vmsweep.inspect_api import inspect_private, inspect_swe_private, version_check
from vmsweep.inspect_api.solver_code import sandbox_needs
from vmsweep.records.jobs import GradePayload
from vmsweep.records.sandbox.agent_program import WantedAgent
from vmsweep.workers.context import job_context
from vmsweep.workers.density import governor
from vmsweep.workers.sandbox import final_files, piped_commands, shared_state
from vmsweep.workers.sandbox.commands import MAX_COMMAND_SECONDS, CommandRunner, SandboxCommand, exception_for
from vmsweep.workers.sandbox.file_inspector import VmInspector, raising_os_errors
from vmsweep.workers.sandbox.final_files import CHANGES_SECONDS, SLOWEST_BYTES_PER_SECOND
from vmsweep.workers.sandbox.session import Session
from vmsweep.workers.sandbox.tools.shortcuts import ToolShortcuts
from vmsweep.workers.vm.errors import GuestRefused
from vmsweep.workers.vm.replies import GuestReply, LateWriteReply, ReplyT

LATE_SECONDS = 0.05  # A process such as `tee` has this long to finish after the command that started it.


class PinnedStack(BaseModel, frozen=True):
    """This config tells the provider to start the current job's stack. Inspect logs it, so it holds only a key."""

    vmsweep_stack: str
    network: str
    pass_env: tuple[str, ...] = ()


@sandboxenv(name="vm")
class VmSandbox(Workspace):
    """A sandbox is one Compose service in a sample's VM. All the services of a sample share one session."""

    def __init__(
        self, session: Session, service: str, submission: bytes | None = None, pass_env: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.submission = submission
        self.session = session
        self._service = service
        self._pass_env = pass_env
        self._commands = ToolShortcuts(CommandRunner(session, service, self._ask))

    @classmethod
    def config_files(cls) -> list[str]:
        return CONFIG_FILES

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return Composition(**config) if "compose_json" in config else PinnedStack(**config)

    @classmethod
    def default_concurrency(cls) -> int | None:
        # Any limit makes Inspect sleep up to a second before each sample. The driver or the governor limits the VMs.
        return None

    def default_polling_interval(self) -> float:
        return 0.02  # `ToolShortcuts` holds each poll until there is something to find.

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        if isinstance(config, PinnedStack):
            return
        try:
            await asyncio.to_thread(version_check.require, ["sandbox"])
            _policy_from_environment()
            await shared_state.current().accelerator()
        except InputError as error:
            raise inspect_private.PrerequisiteError(escape(str(error))) from None

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        await shared_state.current().release()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        shared = shared_state.current()
        submission: bytes | None = None
        pass_env: tuple[str, ...] = ()
        if isinstance(config, PinnedStack):
            context = job_context.current()
            if not (context and context.job.stack):
                raise InputError("This sandbox's config belongs to a job of `vmsweep run`, and works only there.")
            stack = context.job.stack
            policy = NetworkPolicy.parse(config.network)
            pass_env = config.pass_env
            runs_agent = context.job.payload.runs_agent
            programs = context.job.spec.agents if runs_agent else {}
            if isinstance(context.job.payload, GradePayload):
                submission = context.job.payload.submission
        else:
            # Under a plain `inspect eval`, no driver has read the compose file or pinned its images.
            await shared.accelerator()
            policy = _policy_from_environment()
            stack = await shared.pin(shared.reader().read(config, metadata, None, not policy.closed))
            runs_agent = True
            needs = sandbox_needs.of_running_sample()
            programs = await shared.pin_agents(needs.agents)
            stack = stack.model_copy(update={"has_tools": needs.tools})
        if programs or "inspect_swe" in sys.modules:
            inspect_swe_private.take_over_installs(_supply_agent)
        if runs_agent:
            await shared.prepare_second_vms(stack)
        async with contextlib.nullcontext() if shared.scheduled else governor.current().admission():
            session = await Session.open(shared, stack, policy, programs=programs)
        return {
            service: cls(session, service, submission=submission, pass_env=pass_env) for service in session.services
        }

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        await next(iter(environments.values())).as_type(VmSandbox).session.close(interrupted)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        if not cmd:
            raise ValueError("The command is empty.")
        command = SandboxCommand(
            argv=[os.fspath(word) for word in cmd],
            input=_as_bytes(input or b""),
            cwd=None if cwd is None else os.fspath(cwd),
            env={name: str(value) for name, value in (env or {}).items()},
            user=user,
            seconds=min(timeout or MAX_COMMAND_SECONDS, MAX_COMMAND_SECONDS),
        )
        return await self._commands.run(command)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        try:
            await self._ask("write", GuestReply, _as_bytes(contents), path=os.fspath(file), user=_file_user(user))
        except GuestRefused as refusal:
            raise exception_for(refusal, file) from None

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            _, data = await self._ask(
                "read", GuestReply, max_payload=limit, path=os.fspath(file), user=_file_user(user), limit=limit
            )
        except GuestRefused as refusal:
            raise exception_for(refusal, file) from None
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        shells = self.session.shells
        if not shells.address:
            raise ConnectionError("A sample's second VM cannot be entered.")
        # Inspect asks before every sample, only to show the command. That must not cost each sample its threads.
        address = shells.address if inspect_private.sample_is_starting() else await shells.address_for_task()
        command = [sys.executable, "-m", "vmsweep", "connect", address, f"--service={self._service}"]
        return SandboxConnection(type="vm", command=shlex.join([*command, *([f"--user={user}"] if user else [])]))

    @property
    def requests(self) -> int:
        return self.session.requests

    def clock(self) -> float:
        return super().clock() - self.session.vm.held_seconds

    async def mark(self) -> None:
        await self._ask("mark", GuestReply, seconds=self._changes_seconds)

    async def changes(self, exclude: Sequence[str]) -> bytes | None:
        try:
            _, archive = await self._ask(
                "changes",
                GuestReply,
                seconds=self._changes_seconds,
                max_payload=MAX_CHANGES_BYTES,
                exclude=[*exclude, *final_files.tools_folders()],
                limit=MAX_CHANGES_BYTES,
            )
        except GuestRefused as refusal:
            if refusal.kind != "too_large":
                raise
            return None
        return archive

    async def apply(self, changes: bytes) -> None:
        try:
            await self._ask("apply", GuestReply, changes, seconds=self._changes_seconds)
        except GuestRefused as refusal:
            raise exception_for(refusal, "the submission") from None

    async def add(self, archive: bytes) -> None:
        with raising_os_errors():
            await self._ask("apply", GuestReply, archive, seconds=self._changes_seconds, merge=True)

    def keep(self, changes: bytes | None) -> None:
        self.session.kept = changes

    def exclude_from_final_files(self, folder: str, files: Sequence[str]) -> None:
        self.session.spared.folders.append(folder)
        self.session.spared.files += files

    @contextlib.asynccontextmanager
    async def fresh_copy(self, recorded: bool = True, second: str | None = None) -> AsyncIterator[Workspace]:
        async with self.session.fresh_copy(recorded, second) as session:
            yield VmSandbox(session, session.services[0] if second else self._service, pass_env=self._pass_env)

    def service(self, name: str) -> Workspace | None:
        return VmSandbox(self.session, name, pass_env=self._pass_env) if name in self.session.services else None

    async def private(self, folder: str) -> PrivateFolder:
        view = f"{self._service}/{next(self.session.command_numbers)}"
        try:
            await self._ask("private", GuestReply, view=view, folder=folder)
        except GuestRefused as refusal:
            raise exception_for(refusal, folder) from None
        return _VmPrivateFolder(VmSandbox(self.session, view))

    def inspector(self) -> FileInspector:
        return VmInspector(self._ask, self._changes_seconds)

    def piped(self, argv: Sequence[str], user: str | None = None) -> AbstractAsyncContextManager[PipedCommand]:
        return piped_commands.start(self._ask, self.session, self._service, argv, user)

    def narrow(self, policy: NetworkPolicy | None) -> None:
        self.session.narrowed.task = policy

    def fill(self, text: str) -> str:
        return Variables(from_host(self._pass_env)).fill(text)

    @property
    def _changes_seconds(self) -> float:
        return CHANGES_SECONDS * self.session.record.time_factor

    async def _ask(
        self,
        op: str,
        shape: type[ReplyT],
        payload: bytes = b"",
        *,
        seconds: float = 0,
        max_payload: int = 0,
        **fields: Any,
    ) -> tuple[ReplyT, bytes]:
        """Send the guest a request about this service. Time to transfer the payloads is added to `seconds`."""
        if self.session.first or inspect_private.sandbox_is_set_up(self):
            self.session.note_agent_request()
        is_inspects_setup = not (self.session.record.agent_started or SETTING_UP.get())
        seconds += (len(payload) + max_payload) / SLOWEST_BYTES_PER_SECOND
        return await self.session.ask(
            op,
            shape,
            self._service,
            payload,
            is_inspects_setup=is_inspects_setup,
            seconds=seconds,
            max_payload=max_payload,
            **fields,
        )


@dataclass(frozen=True)
class _VmPrivateFolder:
    """This implements `PrivateFolder`, which documents the methods."""

    box: VmSandbox

    async def read(self, name: str, limit: int) -> bytes | None:
        try:
            return (await self.box._ask("private_read", GuestReply, max_payload=limit, name=name, limit=limit))[1]
        except GuestRefused as refusal:
            if refusal.kind != "os":
                raise
            return None

    async def written_late(self, name: str) -> bool:
        grace = LATE_SECONDS * self.box.session.record.time_factor
        reply, _ = await self.box._ask("private_late", LateWriteReply, name=name, grace=grace)
        return reply.late


def _policy_from_environment() -> NetworkPolicy:
    return NetworkPolicy.parse(os.environ.get("VMSWEEP_NETWORK") or "none")


def _as_bytes(contents: str | bytes) -> bytes:
    return contents.encode() if isinstance(contents, str) else contents


def _file_user(user: str | None) -> str | None:
    if user == "":
        raise SandboxUserUnsupportedError("The user must not be empty.")
    return user


async def _supply_agent(wanted: WantedAgent, sandbox: SandboxEnvironment, user: str | None) -> str | None:
    """Mount the program of one of inspect-swe's agents, and return its path. Return None to have it copied in."""
    try:
        box = sandbox.as_type(VmSandbox)
    except TypeError:
        return None
    return await box.session.mount_agent(wanted, box._service)
