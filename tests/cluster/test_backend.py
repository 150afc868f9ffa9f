"""A new kind of cluster needs only one class, and the files of existing clusters load."""

import json
import os

import click
import pytest
from click.testing import CliRunner

from tests.support.common import http_server, write
from vmsweep.cli.commands import cluster as commands
from vmsweep.cluster import kinds, registry
from vmsweep.cluster.aws.backend import AwsBackend
from vmsweep.cluster.backend import ClusterBackend, ExpectedNode
from vmsweep.cluster.rpc_server import node_paths, nodes
from vmsweep.cluster.ssh.backend import SshBackend
from vmsweep.cluster.transport import rpc_client
from vmsweep.common.errors import InputError


class ToyConfig(registry.ClusterConfig):
    colour: str = ""


class ToyBackend(ClusterBackend):
    """The head of this cluster is a local process. `--toy PORT` names a stand-in for Ray's dashboard."""

    description = "for play"
    option_names = frozenset({"toy", "colour"})

    def __init__(self, config):
        self.config = config.read_as(ToyConfig)

    def head_node(self):
        return "toy"

    def up(self, options, dry_run, note):
        self.config.colour = options["colour"]
        self.config.ports = [0, options["toy"], 0]
        self.config.save()
        with self.connect() as rpc:
            rpc.call("nodes.start", self.head_node(), {"python": os.path.abspath("sleeper")})

    def down(self, force, note):
        with self.connect() as rpc:
            rpc.call("nodes.stop", self.head_node())
        return True

    def connect(self):
        return rpc_client.start_local_server()

    def expected_nodes(self):
        return [ExpectedNode(label, f"{self.config.colour} {label}", "starting") for label in ("head", "worker")]


def cluster(*words):
    done = CliRunner().invoke(commands.cluster, words, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


@pytest.fixture
def toy_kind(monkeypatch, tmp_path):
    """Register the toy kind and its flags, and yield the port of a dashboard that lists only the head."""
    monkeypatch.setenv("_VMSWEEP_HOME", str(tmp_path))
    monkeypatch.setitem(kinds.BACKENDS, "toy", ToyBackend)
    flags = [click.Option(["--toy"], type=int), click.Option(["--colour"])]
    monkeypatch.setattr(commands.up, "params", [*commands.up.params, *flags])
    write("sleeper", "#!/bin/sh\nexec sleep 120\n").chmod(0o755)
    head = {"labels": {"vmsweep/host": "head", "vmsweep/cores": "4", "vmsweep/accelerator": "emulation"}}
    with http_server(lambda request, body: (200, {}, {"data": {"result": {"result": [head]}}})) as url:
        yield url.rpartition(":")[2]
    nodes.stop("toy")


def test_a_new_kind_of_cluster_goes_through_up_status_and_down(toy_kind):
    assert "Nodes ready: 1. Slots: 4." in cluster("up", "mine", "--toy", toy_kind, "--colour", "red")
    assert node_paths.is_held(nodes.folder("toy"))

    status = json.loads(cluster("status", "mine", "--json"))
    assert status["state"] == "up"
    assert {node["name"]: node["state"] for node in status["nodes"]} == {"red head": "ready", "red worker": "starting"}
    with pytest.raises(InputError, match="mine is a cluster for play"):
        cluster("up", "mine", "--max-nodes", "2")

    assert "The cluster mine is down." in cluster("down", "mine")
    assert not node_paths.is_held(nodes.folder("toy"))
    assert registry.names() == []


def save_file(**fields):
    """Write a cluster's file that has the fields of both built-in kinds, and does not name its own kind."""
    common = {"format": 1, "name": "old", "id": "0123456789ab", "token": "secret", "ports": [1, 2, 3]}
    unset = {"hosts": [], "head_address": None, "allow_emulation": False, "aws": None, "account": None, "ssh_key": None}
    write(registry._path("old"), json.dumps(common | unset | fields))


def test_a_file_that_names_no_kind_is_recognised_by_its_settings():
    save_file(hosts=["me@box"], allow_emulation=True)
    backend = kinds.load("old")
    assert isinstance(backend, SshBackend)
    assert (backend.config.hosts, backend.config.allow_emulation) == (["me@box"], True)

    save_file(aws={"region": "us-west-2", "ssh_from": ["198.51.100.7/32"]}, account="123456789012", ssh_key="key")
    kinds.load("old").config.save()
    backend = kinds.load("old")
    assert isinstance(backend, AwsBackend)
    assert (backend.config.settings.region, backend.config.ssh_key) == ("us-west-2", "key")


@pytest.mark.parametrize(
    ("fields", "cause"), [({"hosts": 3}, r"old\.json is damaged"), ({"kind": "slurm"}, "Unknown kind of cluster")]
)
def test_a_file_with_bad_settings_or_an_unknown_kind_gets_a_clear_error(fields, cause):
    save_file(**fields)
    with pytest.raises(InputError, match=cause):
        kinds.load("old")
