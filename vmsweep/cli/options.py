"""Flags that several commands share."""

from collections.abc import Callable
from pathlib import Path

import click

from vmsweep.common.sizes import MAX_SLOTS

folder = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
model_base_url = click.option("--model-base-url", metavar="URL", help="Where the models' service is.")
max_connections = click.option(
    "--max-connections", type=click.IntRange(1), help="Calls at once per model, over all nodes."
)
model_patience = click.option(
    "--model-patience",
    type=click.FloatRange(0, 1e6, min_open=True),
    metavar="MINUTES",
    help="Stop a model's cells when none of its calls has succeeded for this long. Default: 15.",
)
allow_emulation = click.option(
    "--allow-emulation", is_flag=True, help="Run without KVM: slower, and with no promise of isolation."
)
images = click.option(
    "--image",
    "images",
    multiple=True,
    metavar="NAME=OTHER",
    help="Use another image, or an archive. A * in NAME matches any text, and a * in OTHER repeats it.",
)
image_source = click.option(
    "--image-source",
    metavar="epoch|official|MIRROR",
    help="Whose SWE-bench images to use, or a mirror of Docker Hub. Default: epoch, for the built-in SWE tasks.",
)
pass_env = click.option("--pass-env", multiple=True, metavar="NAME", help="Let compose files read this host variable.")
network = click.option("--network", metavar="none|public|HOST,...", help="What sandboxes may reach. Default: none.")
build_network = click.option(
    "--build-network", metavar="none|public|HOST,...", help="What Dockerfile builds may reach. Default: public."
)
settings = click.option(
    "-T",
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    help="A task parameter, or one of model, epochs, limit and generate_args.",
)
vary = click.option("--vary", multiple=True, metavar="NAME=A,B", help="Run a cell for each value of a task parameter.")
limit = click.option("--limit", metavar="N|A-B", help="Only the first N samples, or samples A to B. 0 means all.")
sample_id = click.option("--sample-id", metavar="A,B", help="Only these samples.")
out = click.option(
    "--out", type=click.Path(path_type=Path), help="A folder, or s3://BUCKET/PREFIX. Default: one under runs/."
)
slots = click.option("--slots", type=click.IntRange(1, MAX_SLOTS), help="Jobs at once per node. Default: by its cores.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
cluster = click.option(
    "--cluster", metavar="NAME|ADDRESS", help="Run on one of `vmsweep cluster up`, or on another Ray."
)
detach = click.option("--detach", is_flag=True, help="Return once it has begun on the cluster.")
send = click.option("--send", multiple=True, metavar="PATH", help="A further file or folder for the cluster.")
send_env = click.option("--send-env", multiple=True, metavar="NAME", help="A further variable for the cluster.")
requirements = click.option("--requirements", multiple=True, metavar="FILE", help="More for pip to install there.")


def for_a_cluster(command: Callable[..., None]) -> Callable[..., None]:
    return cluster(detach(send(send_env(requirements(command)))))
