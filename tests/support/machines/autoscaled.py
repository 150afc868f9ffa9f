"""Run a sweep under Ray's own autoscaler, with its provider of local nodes, and print how the cluster's size changed.

Run this only in a PID namespace of its own, because it leaves Ray's processes to end with the namespace.
"""

import json
import os
import subprocess
import time
from pathlib import Path

from tests.support.common import BIN, TASKS, eventually, write
from tests.support.machines import many_nodes

ADDRESS = "127.0.0.1:6379"
PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
WORKER = {"resources": {"CPU": 0, "vmsweep": 1, "object_store_memory": 100 << 20}, "node_config": {}, "max_workers": 3}
CONFIG = {
    "cluster_name": "test",
    "max_workers": 3,
    "upscaling_speed": 10,
    "idle_timeout_minutes": 0.1,
    "provider": {
        "type": "external",
        "module": PROVIDER,
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    },
    "available_node_types": {"ray.head.default": {"resources": {"CPU": 0}, "node_config": {}}, "worker": WORKER},
    "head_node_type": "ray.head.default",
    "auth": {},
    "docker": {},
    "file_mounts": {},
    "initialization_commands": [],
    "setup_commands": [],
    "head_setup_commands": [],
    "worker_setup_commands": [],
    "head_start_ray_commands": [],
    "worker_start_ray_commands": [],
    "cluster_synced_files": [],
    "file_mounts_sync_continuously": False,
    "rsync_exclude": [],
    "rsync_filter": [],
}


def main():
    assert os.getpid() < 10, "This program must run in a PID namespace of its own."
    with many_nodes.privately() as folder:
        import ray

        start = [BIN / "ray", "start", "--head", "--num-cpus=0", "--include-dashboard=false", f"--temp-dir={folder}"]
        start += [
            f"--autoscaling-config={write('scaling.yaml', json.dumps(CONFIG))}",
            "--object-store-memory=100000000",
        ]
        switches = {"AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "0"}
        subprocess.run(start, check=True, env=os.environ | switches, stdout=subprocess.DEVNULL)
        ray.init(address=ADDRESS, logging_level="ERROR", log_to_driver=False)

        def workers():
            return sum(node["Alive"] and "vmsweep" in node["Resources"] for node in ray.nodes())

        before = workers()
        counts = []
        inputs = ["wait", *(f"slow {number}" for number in range(40))]
        sweep = {"tasks": f"{TASKS}@troubled", "params": {"inputs": inputs}, "models": "scripted/honest"}
        with many_nodes.drive(ADDRESS, **sweep, slots=2, out="out") as driver:
            # Wait until the cluster has grown to three workers, and shrunk to the one that holds the waiting episode.
            deadline = time.monotonic() + 240
            while time.monotonic() < deadline and not (max(counts, default=0) == 3 and counts[-1] == 1):
                counts.append(workers())
                time.sleep(0.5)
            Path("go").touch()
            assert driver.wait(200) == 0
        eventually(lambda: not workers(), 100)
        print(f"before {before}, at most {max(counts)}, beside the slow episode {counts[-1]}, after {workers()}")
        ray.shutdown()


if __name__ == "__main__":
    main()
