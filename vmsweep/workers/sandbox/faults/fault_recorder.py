"""Record whose fault it is if a sample's VM fails, and keep a sample that is spoilt from being scored.

A VM is "lost" if the failure is ours, and the sample then has no score. A sandbox is "broken" if the agent brought the
failure about, and the sample is still scored.
"""

from inspect_ai.event import ModelEvent
from inspect_ai.log import transcript
from inspect_ai.util import SandboxUnavailableError, store

from vmsweep.contracts.network_failures import CutOff
from vmsweep.inspect_api import inspect_private
from vmsweep.records.sandbox.sample_record import STORE_KEY, SandboxRecord
from vmsweep.records.sandbox.stack import Stack
from vmsweep.workers.context import job_context
from vmsweep.workers.sandbox.faults import damage
from vmsweep.workers.vm.errors import VmLost
from vmsweep.workers.vm.replies import GuestHealth


class FaultRecorder:
    def __init__(self, record: SandboxRecord, first: "FaultRecorder | None") -> None:
        """Write to `record`. For a sample's second VM, `first` is the recorder of the sample's own VM."""
        self._record = record
        self._first = first
        self._job = job_context.current()
        self._store = store()
        self._transcript = transcript()
        self.publish()

    def publish(self) -> None:
        """Copy the record into the sample's store. A second VM's record is not published."""
        if not self._first:
            self._store.set(STORE_KEY, self._record.model_dump())

    def record_loss(self, cause: str) -> None:
        """Record that the VM was lost through our fault, and withdraw the sample's scores. The first cause is kept."""
        self._record.lost = self._record.lost or cause
        self.publish()
        inspect_private.withdraw_scores(self._transcript, f"The sandbox's VM was lost: {self._record.lost}")
        if self._job and self._job.replayer:
            self._job.replayer.note_lost_sandbox(cause)
        if self._first:
            self._first.record_loss(cause)

    def record_breakage(self, cause: str) -> Exception:
        """Record that the sandbox has broken, and return the exception to raise.

        Before the agent has started, the failure cannot be the agent's, so the VM counts as lost.
        """
        if self._record.agent_started and not self._record.broke:
            self._record.broke = cause
            self._record.broke_before_model = not any(isinstance(event, ModelEvent) for event in transcript().events)
        elif not self._record.agent_started:
            self.record_loss(f"{cause} during set-up")
        self.publish()
        if self._record.lost:
            return VmLost(self._record.lost)
        return SandboxUnavailableError(f"The sandbox is broken: {cause}.")

    def take_health(self, health: GuestHealth, stack: Stack) -> None:
        """Record any damage that the agent has left. A VM at one of our default limits counts as lost."""
        self._record.damage = damage.of(health)
        if cause := damage.default_limit_reached(health, stack):
            self.record_loss(cause)
        elif health.stopped:
            self.record_breakage("its container stopped")
        elif health.no_shell:
            self.record_breakage(damage.NO_SHELL)

    def conclude(self, interrupted: bool) -> None:
        """Publish the final record, and raise if the sample's score cannot stand."""
        self.publish()
        # The store can be replaced by a solver. The transcript cannot.
        transcript().info(self._record.model_dump(), source=STORE_KEY)
        if self._record.lost and not interrupted:
            raise VmLost(f"The sandbox's VM was lost: {self._record.lost}")
        if self._record.cut_off:
            inspect_private.withdraw_scores(self._transcript, self._record.cut_off)
            raise CutOff(self._record.cut_off)
