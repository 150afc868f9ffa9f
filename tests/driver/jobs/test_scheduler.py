"""Test the scheduler and the judging of nodes, with made-up jobs and no Ray."""

import copy
from collections import Counter
from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from vmsweep.driver.dispatch.node_health import NodeHealth
from vmsweep.driver.jobs.scheduler import Drop, Fetch, Group, Room, Scheduler, Start, Supply

NOTHING = Room()


@dataclass(frozen=True)
class Job:
    name: int | str
    snapshot: str | None = None
    reserved: Room = NOTHING
    alone: bool = False
    avoid: tuple = ()
    lane: str = ""


def group(jobs, *images):
    jobs = list(jobs)
    new_group = Group(frozenset(images), len(jobs))
    new_group.unsupplied = iter(jobs)
    return new_group


def steps(scheduler):
    """Return the steps that concern a node, after supplying jobs as the dispatcher does."""
    found = []
    for step in scheduler.assign():
        if isinstance(step, Supply):
            if job := next(step.group.unsupplied, None):
                step.group.supply(job)
        elif not isinstance(step, Drop):
            found.append(step)
    return found


def image(name, jobs):
    """Return a group of this many jobs that need one image. They are named after it, such as x0 and x1."""
    return group((Job(f"{name}{number}") for number in range(jobs)), name)


def make_scheduler(*groups, slots=2, memory=10_000, nodes="A", **options):
    scheduler = Scheduler(groups, **options)
    for node in nodes:
        scheduler.add_node(node, slots, memory)
    return scheduler


def starts(scheduler):
    return [step for step in steps(scheduler) if isinstance(step, Start)]


def placed(started):
    """Describe the started jobs as "node:job", in order."""
    return " ".join(f"{step.node}:{step.job.name}" for step in started)


def test_a_job_is_handed_out_as_soon_as_a_slot_frees():
    scheduler = make_scheduler(image("x", 4))
    _, second = starts(scheduler)
    assert starts(scheduler) == []
    scheduler.release(second)
    assert (placed(starts(scheduler)), scheduler.unserved()) == ("A:x2", 1)


def test_a_new_job_is_charged_what_it_is_expected_to_use_and_a_snapshot_only_once():
    assert len(starts(make_scheduler(group(Job(n, "same") for n in range(99)), slots=99, memory=4000))) == 13
    assert len(starts(make_scheduler(group(Job(n, str(n)) for n in range(99)), slots=99, memory=4000))) == 4


def test_a_report_changes_a_nodes_slots_and_room():
    scheduler = make_scheduler(group(Job(n, "same") for n in range(99)), slots=2)
    assert len(starts(scheduler)) == 2
    scheduler.set_room("A", 5, Room(10_000, 1))
    assert len(starts(scheduler)) == 3
    for room in (Room(255, 1), Room(10_000, -1)):
        scheduler.set_room("A", 50, room)
        assert starts(scheduler) == []


def test_a_moved_job_waits_for_its_whole_size_and_no_smaller_job_passes_it():
    scheduler = make_scheduler(jobs := group(Job(n, "same") for n in range(9)), slots=1)
    starts(scheduler)
    scheduler.put_urgent(Job("moved", "same", Room(8000)), jobs)
    scheduler.set_room("A", 9, Room(7999))
    assert starts(scheduler) == []
    scheduler.set_room("A", 9, Room(8300))
    assert placed(starts(scheduler)) == "A:moved A:1"


def test_retries_and_grading_come_before_new_episodes():
    scheduler = make_scheduler(image("x", 1), image("y", 4), slots=2)
    first, _ = starts(scheduler)
    scheduler.release(first)
    scheduler.put_urgent(Job("grade"), first.group)
    assert placed(starts(scheduler)) == "A:grade"


def test_jobs_that_were_held_back_keep_their_order_and_come_before_new_ones():
    scheduler = make_scheduler(x := image("x", 9), y := image("y", 9), slots=1)
    scheduler.add_node("B", 1, 10_000, holds={"x", "y"})
    scheduler.remove_node("A")
    order = []
    for name, group in [("a", x), ("c", y), ("b", x)]:
        scheduler.put_ready(Job(name), group)
    scheduler.put_urgent(Job("grade"), y)
    for _ in range(4):
        scheduler.release(*(started := starts(scheduler)))
        order += started
    assert placed(order) == "B:grade B:a B:b B:x0"


def test_retries_that_are_never_to_run_keep_no_node_waiting():
    scheduler = make_scheduler(
        jobs := image("x", 9), slots=1, nodes="AB", turn=lambda job: "never" if job.avoid else "now"
    )
    scheduler.put_urgent(Job("again", avoid=("A",)), jobs)
    assert placed(starts(scheduler)) == "A:x0 B:x1"


def test_each_node_keeps_to_its_images_but_no_slot_idles_for_that():
    scheduler = make_scheduler(image("x", 9), image("y", 3), nodes="AB")
    running = starts(scheduler)
    assert placed(running) == "A:x0 A:x1 B:y0 B:y1"
    for each in running[2:]:
        scheduler.release(each)
    assert placed(starts(scheduler)) == "B:y2 B:x2"


def test_a_node_begins_with_the_images_that_it_has():
    scheduler = make_scheduler(image("x", 2), image("y", 2))
    scheduler.add_node("B", 2, 10_000, holds={"x"})
    assert placed(starts(scheduler)) == "B:x0 B:x1 A:y0 A:y1"


def test_the_next_images_are_fetched_while_the_last_jobs_of_one_run():
    scheduler = make_scheduler(image("x", 4), image("y", 2), image("z", 2))
    first, _ = steps(scheduler)
    scheduler.release(first)
    assert steps(scheduler)[1:] == [Fetch("A", frozenset("y"))]


def test_a_lost_nodes_jobs_come_first_on_another():
    scheduler = make_scheduler(image("x", 1), image("y", 9), slots=1, nodes="AB")
    lost, other = starts(scheduler)
    scheduler.remove_node("A")
    scheduler.put_urgent(lost.job, lost.group)
    scheduler.release(other)
    assert placed(starts(scheduler)) == "B:x0"


def test_a_retry_goes_to_another_node_if_there_is_one_and_the_failing_node_waits_for_it():
    scheduler = make_scheduler(image("x", 9), slots=1, nodes="AB")
    failed, other = starts(scheduler)
    scheduler.release(failed)
    scheduler.put_urgent(Job("again", avoid=("A",)), failed.group)
    assert starts(scheduler) == []
    scheduler.remove_node("B")
    assert (placed(starts(scheduler)), other.node) == ("A:again", "B")


def test_only_so_many_jobs_have_an_actor_each():
    scheduler = make_scheduler(jobs := image("x", 9), slots=4)
    for number in range(3):
        scheduler.put_urgent(Job(number, alone=True), jobs)
    assert placed(starts(scheduler)) == "A:0 A:1 A:x0 A:x1"


def test_a_job_that_is_not_to_run_is_dropped_and_one_for_later_is_kept():
    turns = {"x0": "never", "x1": "now", "x2": "later"}
    scheduler = make_scheduler(image("x", 3), image("y", 1), slots=3, turn=lambda job: turns.get(job.name, "later"))
    assert (placed(starts(scheduler)), scheduler.has_waiting(), scheduler.unserved()) == ("A:x1", True, 0)
    turns["x2"] = "now"
    assert placed(starts(scheduler)) == "A:x2"


@given(
    st.lists(st.lists(st.sampled_from([0, 1000, 3000, 4000]), max_size=8), max_size=6), st.integers(1, 6), st.randoms()
)
def test_every_job_ends_once_within_slots_and_memory_though_nodes_are_lost(sizes, slots, random):
    jobs = [[Job((g, n), f"{g}-{mib}", Room(mib)) for n, mib in enumerate(each)] for g, each in enumerate(sizes)]
    scheduler = make_scheduler(*(group(each, str(g)) for g, each in enumerate(jobs)), slots=slots, nodes="AB")
    nodes, running, ended = ["A", "B"], [], []
    while running or scheduler.has_waiting():
        running += starts(scheduler)
        for node in nodes:
            own = [each.job for each in running if each.node == node]
            assert len(own) <= slots
            assert sum(job.reserved.memory_mib for job in own) <= 10_000
        if not running:  # Only empty groups were left, which the scheduler learns during `assign`.
            assert not scheduler.has_waiting()
        elif len(nodes) < 6 and random.random() < 0.2:
            lost = nodes[-2]
            scheduler.remove_node(lost)
            nodes.append(f"node {len(nodes)}")
            scheduler.add_node(nodes[-1], slots, 10_000)
            for each in [each for each in running if each.node == lost]:
                running.remove(each)
                scheduler.put_urgent(each.job, each.group)
        else:
            done = running.pop(random.randrange(len(running)))
            scheduler.release(done)
            ended.append(done.job)
    assert Counter(ended) == Counter(job for each in jobs for job in each)


def test_a_question_changes_nothing_and_a_job_that_will_never_run_is_reported():
    jobs = image("x", 2)
    scheduler = make_scheduler(jobs, turn=lambda job: "never")
    before = copy.deepcopy({name: value for name, value in vars(jobs).items() if name != "unsupplied"})
    assert (scheduler.has_waiting(), scheduler.unserved(), scheduler.stacks_in_use()) == (True, 2, set())
    assert before.items() <= vars(jobs).items()

    assigning = scheduler.assign()
    assert next(assigning) == Supply(jobs)
    jobs.supply(job := next(jobs.unsupplied))
    assert list(assigning) == [Drop(job), Supply(jobs)]
    assert (job.name, scheduler.has_waiting()) == ("x0", False)


def test_a_node_is_out_only_when_its_failures_succeed_elsewhere():
    health = NodeHealth()
    for job in range(9):
        health.failed("A", job)
    assert [health.succeeded("B", job, ["A"]) for job in range(3)] == [[], [], ["A"]]

    health = NodeHealth()
    for job in range(9):
        health.failed("A", job)
    health.succeeded("A", "another", [])
    assert not any(health.succeeded("B", job, ["A"]) for job in range(9))


def test_jobs_that_are_set_aside_let_others_pass_and_come_back_first_in_their_order():
    turns = {"sick": "aside", "well": "now"}
    jobs = group(Job(f"{lane}{number}", lane=lane) for number in range(3) for lane in turns)
    scheduler = make_scheduler(jobs, turn=lambda job: turns[job.lane])
    running = starts(scheduler)
    assert placed(running) == "A:well0 A:well1"
    turns["sick"] = "now"
    for step in running:
        scheduler.release(step)
    assert placed(starts(scheduler)) == "A:sick0 A:sick1"


def test_a_lane_that_is_stopped_while_it_is_aside_leaves_nothing_waiting():
    turns = ["aside"]
    scheduler = make_scheduler(image("x", 3), turn=lambda job: turns[0])
    assert (starts(scheduler), scheduler.has_waiting(), scheduler.unserved()) == ([], True, 0)
    turns[0] = "never"
    assert (starts(scheduler), scheduler.has_waiting()) == ([], False)


def test_a_parked_job_lends_its_slot_but_not_its_memory():
    scheduler = make_scheduler(group(Job(number, reserved=Room(400)) for number in range(5)), slots=1, memory=1000)
    assert placed(starts(scheduler)) == "A:0"
    scheduler.park({"A": 1})
    assert placed(starts(scheduler)) == "A:1"
    scheduler.park({"A": 2})
    assert starts(scheduler) == []
