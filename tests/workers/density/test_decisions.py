"""Test the pure decisions about turns on the processors, shortages and admission."""

from hypothesis import given
from hypothesis import strategies as st

from vmsweep.driver.dispatch.admission import Admission
from vmsweep.driver.jobs.scheduler import Room
from vmsweep.records.sandbox.node_load import Level, NodeLoad
from vmsweep.workers.density import cpu_turns
from vmsweep.workers.density.cpu_turns import Contender
from vmsweep.workers.density.shortage import Shortage

TOTAL = 16_384


def memory(free):
    return Level("memory", free, TOTAL)


def load(free=TOTAL, idle=2, with_vm=(), crowded=False, disk=100_000):
    return NodeLoad(memory(free), Level("disk", disk, 200_000), idle, crowded, frozenset(with_vm))


def test_as_many_vms_run_as_got_a_core_each_and_one_more_if_a_core_is_idle():
    assert cpu_turns.places(8, running=8, ran=4, waited=4, idle_cores=0, cores=8) == 4
    assert cpu_turns.places(4, running=4, ran=4, waited=0.1, idle_cores=0.1, cores=8) == 4
    assert cpu_turns.places(4, running=4, ran=4, waited=0.1, idle_cores=3, cores=8) == 5
    assert cpu_turns.places(8, running=0, ran=0, waited=0, idle_cores=8, cores=8) == 8
    assert cpu_turns.places(1, running=1, ran=1, waited=9, idle_cores=0, cores=8) == 1


def test_a_new_command_goes_before_a_long_one_but_cuts_no_turn_short():
    long, new = Contender(has_turn=True, turn_seconds=0.4, served_seconds=60), Contender()
    assert cpu_turns.choose([long, new], 1) == [long]
    long.turn_seconds = 1
    assert cpu_turns.choose([long, new], 1) == [new]


@given(st.integers(2, 12), st.integers(1, 4))
def test_vms_that_are_always_busy_get_equal_time(count, places):
    vms = [Contender() for _ in range(count)]
    for _ in range(400):
        chosen = cpu_turns.choose(vms, places)
        for vm in vms:
            vm.turn_seconds = (vm.turn_seconds if vm.has_turn else 0) + 0.25
            vm.has_turn = vm in chosen
            vm.served_seconds += 0.25 * vm.has_turn
    assert max(vm.served_seconds for vm in vms) - min(vm.served_seconds for vm in vms) <= cpu_turns.TURN_SECONDS


def first_moved(held_by_worker, reserved=()):
    """Let each worker look at a full node again and again, and return the VMs that are moved first."""
    shortages = [Shortage() for _ in held_by_worker]
    for _ in range(50):
        moved = [each.step(memory(500), held, reserved) for each, held in zip(shortages, held_by_worker, strict=True)]
        if any(moved):
            return set(filter(None, moved))
    return set()


def test_the_nodes_largest_vm_is_moved_though_no_worker_knows_the_others_vms():
    assert first_moved([{"a": 900, "b": 100}, {"c": 3000, "d": 1500}, {"e": 1800}]) == {"c"}


def test_a_reserved_vm_is_moved_only_if_nothing_else_would_help():
    assert first_moved([{"reserved": 9000}, {"other": 400}], {"reserved"}) == {"other"}
    assert first_moved([{"reserved": 9000}], {"reserved"}) == {"reserved"}


def test_a_lone_small_vm_runs_on_when_another_program_has_filled_the_node():
    shortage = Shortage()
    assert [shortage.step(memory(10), {"a": 100}, ()) for _ in range(50)] == [None] * 50
    assert (shortage.must_pause_all, shortage.is_tight) == (False, True)
    assert first_moved([{"a": 100, "b": 120}]) == {"b"}


def test_nothing_is_moved_while_memory_comes_back_and_a_fast_fall_is_tight_early():
    shortage = Shortage()
    assert [shortage.step(memory(free), {"a": 9000}, ()) for free in (100, 300, 500)] == [None] * 3
    tight = []
    for free in (9000, 8900, 4000, 4000):
        shortage.step(memory(free), {}, ())
        tight.append(shortage.is_tight)
    assert tight == [False, False, True, False]


def admission_with(jobs, cost=256, most=4096):
    admission = Admission(least_slots=2, most_slots=most, cores=2, memory_mib=TOTAL)
    for job in range(jobs):
        admission.started(job, Room(cost), is_reserved=cost > 256)
    return admission


def test_a_node_grows_only_by_its_idle_cores_and_only_beyond_the_jobs_that_have_their_vm():
    def slots(admission=None, **report):
        admission = admission or admission_with(50)
        admission.take_report(load(**{"with_vm": range(50), **report}), now=0)
        return admission.slots

    assert (slots(), slots(idle=1), slots(with_vm=range(10))) == (56, 53, 16)
    assert (slots(idle=0.3), slots(crowded=True), slots(admission_with(50, most=2))) == (2, 2, 2)


def test_a_new_job_is_charged_until_its_use_shows_and_a_moved_one_until_it_ends():
    for cost, later in [(256, 0), (4000, 4000)]:
        admission = admission_with(1, cost)
        rooms = [admission.take_report(load(with_vm=vms), now) for now, vms in [(0, []), (99, [0]), (200, [0])]]
        admission.ended(0)
        rooms.append(admission.take_report(load(), 201))
        assert [TOTAL * 0.75 - room.memory_mib for room in rooms] == [cost, cost, later, 0]
    assert admission.take_report(load(disk=6000), 202).disk_mib < 0


def test_a_cluster_is_sized_by_what_a_node_will_hold_and_not_by_a_moments_load():
    admission = admission_with(2)
    expected = []
    for now, idle, with_vm in [(0, 0, []), (60, 0, []), (61, 0, [0, 1]), (80, 0, [0, 1]), (81, 2, [0, 1])]:
        admission.take_report(load(idle=idle, with_vm=with_vm), now)
        expected.append(admission.expected_slots)
    assert expected == [24, 24, 26, 2, 26]


def test_jobs_with_no_sandbox_let_a_node_grow_too():
    admission = admission_with(0)
    for job in range(30):
        admission.started(job, Room(), is_reserved=False, needs_vm=False)
    admission.take_report(load(), now=0)
    assert admission.slots == 36
