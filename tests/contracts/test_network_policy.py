"""The address rules, as pure functions. Nothing here connects to anything."""

import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vmsweep.common.errors import InputError
from vmsweep.contracts.network_policy import NetworkPolicy, as_address

PUBLIC = "93.184.215.14"
OWN = "93.184.215.99"


def allows(policy, host, address=None, port=443):
    policy = NetworkPolicy.parse(policy)
    refusal = policy.host_refusal(host, port) or policy.address_refusal(
        as_address(address or host), port, {as_address(OWN)}
    )
    return refusal is None


@pytest.mark.parametrize(
    ("policy", "host", "allowed"),
    [
        ("none", "a.test", False),
        ("public", "a.test", True),
        ("a.test", "a.test", True),
        ("A.Test., b.test", "a.test", True),
        ("a.test", "b.a.test", False),
        ("a.test", "a.test.evil.test", False),
        ("a.test", PUBLIC, False),
        ("*.a.test", "c.b.a.test", True),
        ("*.a.test", "a.test", False),
        ("*.a.test", "evila.test", False),
        ("*.a.test", "*.a.test", False),
        ("*.a.test", "evil.test\0.a.test", False),
        ("*.a.test", "evil.test\n.a.test", False),
        ("a.test:443", "a.test", True),
        ("a.test:80", "a.test", False),
        (PUBLIC, PUBLIC, True),
        (PUBLIC, "a.test", False),
        *(("public", number, False) for number in ("2130706433", "0x7f000001", "127.1", "0177.0.0.1", "")),
    ],
)
def test_a_host_is_allowed_only_if_the_policy_covers_its_name_and_port(policy, host, allowed):
    assert allows(policy, host, PUBLIC) is allowed


@pytest.mark.parametrize(
    "address",
    [
        *["127.0.0.1", "127.9.9.9", "0.0.0.0", "10.1.2.3", "172.31.0.1", "192.168.0.1", "169.254.169.254"],
        *["100.100.100.200", "168.63.129.16", "192.0.0.192", "198.18.0.2", "224.0.0.1", "255.255.255.255", OWN],
        *["::1", "::", "fe80::1", "fd00:ec2::254", "fec0::1", "ff0e::1", "::ffff:10.0.0.1", f"::ffff:{OWN}"],
        *["64:ff9b::a00:1", "2002:7f00:1::", "::10.0.0.1"],
    ],
)
def test_an_inner_address_is_refused_unless_it_is_listed_exactly(address):
    assert not allows("public", address)
    assert not allows("public,a.test,*.test", "a.test", address)
    assert allows(address, address)
    assert allows(f"a.test,{address}", "a.test", address)


def test_a_listed_port_opens_no_other():
    assert allows("10.0.0.5:8080", "10.0.0.5", port=8080)
    assert not allows("public,10.0.0.5:8080", "10.0.0.5", port=6379)
    assert allows("public", "2606:2800::1")


@given(
    st.sampled_from(["10.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"]),
    st.data(),
)
def test_no_address_of_an_inner_range_is_public(network, data):
    assert not allows("public", str(data.draw(st.ip_addresses(network=ipaddress.ip_network(network)))))


@pytest.mark.parametrize(
    "text", ["", "none,a.test", "*", "a.*.test", "10.0.0.0/8", "http://a.test", "a.test:0", "a.test:70000", "1.2.3"]
)
def test_a_bad_list_is_refused(text):
    with pytest.raises(InputError):
        NetworkPolicy.parse(text)


def test_a_policy_has_one_spelling():
    text = str(NetworkPolicy.parse("B.test:80 localhost:1, [::1]:2,*.a.test,PUBLIC,fd00::1"))
    assert text == str(NetworkPolicy.parse(text)) == "public,*.a.test,127.0.0.1:1,[::1]:2,[fd00::1],b.test:80"
