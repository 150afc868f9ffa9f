import shutil
from pathlib import Path

import vmsweep
from vmsweep.driver import status
from vmsweep.driver.progress import EventLog, Running
from vmsweep.records.events import Event


def test_following_an_episode_skips_the_check_that_it_waited_for():
    log = EventLog(Path())
    log.open()
    for kind, fields in [("validate", "done"), ("episode", "started"), ("message", None), ("episode", "done")]:
        log.add(Event(kind, {"status": fields} if fields else {}), cell="c", sample=1, epoch=1, attempt=1)
    log.flush()
    told = status.follow(Path(), Running("c", 1, 1, 1, "episode", "node", "now", 0))
    assert [event["type"] for event in told] == ["episode", "message", "episode"]


def test_a_folder_with_no_status_file_has_a_status():
    shutil.copytree(Path(__file__).with_name("format-1") / "sweep", "sweep")
    found = vmsweep.status("sweep")
    assert (found.state, [(cell.done, cell.planned) for cell in found.cells.values()]) == ("finished", [(1, 1)])
