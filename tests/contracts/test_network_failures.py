"""Which failed attempts can spoil an episode, and what the error then says."""

import pytest

from vmsweep.contracts.network_failures import cut_off, explain, needed_by_tests
from vmsweep.contracts.network_policy import NarrowedPolicy, NetworkPolicy
from vmsweep.records.sandbox.network import NetworkAttempt


def attempt(host="files.test", run="none", task=None, port=None):
    problem = NarrowedPolicy(NetworkPolicy.parse(run), task and NetworkPolicy.parse(task)).host_refusal(host, port)
    return NetworkAttempt(time="", host=host, port=port, allowed=problem is None, problem=problem)


@pytest.mark.parametrize(
    ("made", "counts"),
    [
        (attempt(), True),
        (attempt(run="other.test"), True),
        (attempt(run="files.test:443"), False),
        (attempt(run="files.test:443", port=80), True),
        (attempt(task="files.test"), True),
        (attempt(task="none"), False),
        (attempt("database", port=5432), False),
    ],
)
def test_an_attempt_is_cut_off_only_if_another_network_would_have_helped(made, counts):
    assert cut_off([made]) == ([made] if counts else [])


@pytest.mark.parametrize(
    ("control", "passed", "needed"),
    [
        ([], False, False),
        ([attempt("other.test")], False, False),
        ([attempt()], False, True),
        ([attempt()], True, False),
        ([attempt(run="public")], True, True),
    ],
)
def test_tests_need_a_host_that_they_go_to_without_the_agent_unless_they_pass_without_it(control, passed, needed):
    assert bool(needed_by_tests([attempt()], control, passed)) == needed


def test_the_error_names_a_few_hosts_and_the_flag():
    message = explain("The scorer", [attempt(f"{number}.test") for number in [0, *range(7)]])
    assert message.startswith("The scorer could not reach 0.test (the network is closed), 1.test")
    assert "4.test (the network is closed), and 2 more. Allow what it needs with --network" in message
