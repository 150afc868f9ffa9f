from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from vmsweep.driver.scheduler import Scheduler


@dataclass(frozen=True)
class Job:
    name: int
    snapshot: str | None = None
    memory_mib: int = 0
    vms: int = 1


def scheduler(jobs, slots=2, memory=10_000, workers=1):
    made = Scheduler(jobs)
    made.add_node("node", slots, memory)
    for worker in range(workers):
        made.add_worker(worker, "node")
    return made


def names(made):
    return [job.name for _, job in made.assign()]


def test_a_job_is_handed_out_as_soon_as_a_slot_frees():
    made = scheduler(map(Job, range(4)))
    assert names(made) == [0, 1]
    assert names(made) == []
    made.release(0, Job(1))
    assert names(made) == [2]


def test_a_job_with_a_second_vm_reserves_its_memory():
    jobs = [Job(name, "shared", 1000, vms=2) for name in range(4)]
    assert names(scheduler(jobs, slots=4, memory=6999)) == [0, 1]


def test_retries_and_grading_come_before_new_episodes():
    made = scheduler(map(Job, range(4)), slots=1)
    names(made)
    made.release(0, Job(0))
    made.put_first(Job(99))
    assert names(made) == [99]


def test_a_nodes_slots_are_spread_over_its_workers():
    assert [worker for worker, _ in scheduler(map(Job, range(9)), slots=4, workers=2).assign()] == [0, 1, 0, 1]


def test_a_snapshot_is_counted_once_and_each_vm_apart():
    assert names(scheduler([Job(n, "same", 2000) for n in range(9)], slots=9)) == [0, 1, 2, 3]
    assert names(scheduler([Job(n, str(n), 2000) for n in range(9)], slots=9)) == [0, 1]


def test_a_removed_worker_gets_nothing():
    made = scheduler(map(Job, range(2)), workers=2)
    made.remove_worker(0)
    assert [worker for worker, _ in made.assign()] == [1, 1]


@given(st.lists(st.sampled_from([0, 1000, 3000, 7000]), max_size=30), st.integers(1, 6), st.randoms())
def test_every_job_runs_once_within_slots_and_memory(sizes, slots, random):
    jobs = [Job(number, str(size), size) for number, size in enumerate(sizes)]
    made, running, started = scheduler(jobs, slots, workers=2), [], []
    while running or made.has_waiting():
        new = list(made.assign())
        running += new
        started += [job for _, job in new]
        used = [job.memory_mib for _, job in running]
        assert len(running) <= slots
        assert len(running) == 1 or sum(used) + sum(set(used)) <= 10_000
        made.release(*running.pop(random.randrange(len(running))))
    assert started == jobs
