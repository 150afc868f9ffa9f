"""Run the private Ray of one local sweep, with its first worker, until standard input ends.

Usage: python -m vmsweep.cluster.ray_runtime.local_head FOLDER MODULE:CLASS

The class is that of the worker's actor. Once a driver can connect, Ray's address is printed. `local.py` starts this.
"""

import logging
import os
import pkgutil
import signal
import sys
import threading

from vmsweep.records.ray_cluster import FIRST_WORKER, NAMESPACE, NODE_RESOURCE

OBJECT_STORE_BYTES = 512 << 20


def _die_with_the_driver() -> None:
    sys.stdin.read()  # This returns when the driver's end of the pipe closes.
    os.killpg(0, signal.SIGKILL)


def main(folder: str, worker_class: str) -> None:
    watcher = threading.Thread(target=_die_with_the_driver, daemon=True)
    watcher.start()
    import ray

    from vmsweep.cluster.ray_runtime import ray_private

    ray_private.leave_out_helpers()
    ray.init(
        address="local",
        namespace=NAMESPACE,
        include_dashboard=False,
        num_cpus=0,  # Our actors reserve no CPU, and Ray would start an idle worker for each one.
        num_gpus=0,
        resources={NODE_RESOURCE: 1},
        object_store_memory=OBJECT_STORE_BYTES,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _temp_dir=folder,
    )
    worker = ray.remote(pkgutil.resolve_name(worker_class)).options(num_cpus=0, name=FIRST_WORKER).remote()
    worker.preload.remote()
    print(f"\naddress {ray.get_runtime_context().gcs_address}", flush=True)
    watcher.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
