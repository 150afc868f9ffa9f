"""Hold what the driver knows about a job that it has sent to a worker."""

from dataclasses import dataclass

from vmsweep.driver.jobs.pending_job import PendingJob
from vmsweep.driver.jobs.scheduler import Start


@dataclass
class DispatchedJob:
    worker: int
    start: Start[PendingJob]
    node_name: str
    void: str | None = None
    """If the job's result cannot count, whatever it turns out to be, this says why."""
    made_progress: bool = False
    """The job has recorded a reply that takes its episode further."""
