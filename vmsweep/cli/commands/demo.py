"""`vmsweep demo`."""

from datetime import datetime
from pathlib import Path

import click

from vmsweep.cli import options


@click.command()
@click.option("--out", type=click.Path(path_type=Path), help="The sweep's folder. Default: a new one under runs/.")
@options.cluster
def demo(out: Path | None, cluster: str | None) -> None:
    """Run an honest and a cheating scripted model on three small problems, in three splits.

    It needs no key. Where KVM does not work it emulates, since the only code that it runs is our own.
    """
    from vmsweep.cli.run_and_print import sweep
    from vmsweep.driver.settings.request import Request
    from vmsweep.tasks.inputs.datasets import SPLITS
    from vmsweep.tasks.scripted_models import DEMO
    from vmsweep.vm_images import required_programs

    if cluster is None:
        required_programs.require_platform()
    request = Request(
        task="impossiblebench-livecodebench",
        models=["scripted/honest", "scripted/cheat"],
        params={"dataset": str(DEMO / "problems.jsonl"), "max_attempts": 2},
        axes={"split": list(SPLITS)},
        out=out or Path("runs", f"demo-{datetime.now():%Y%m%d-%H%M%S}"),
        allow_emulation=True,
        cluster=cluster,
    )
    sweep(request, as_json=False)
