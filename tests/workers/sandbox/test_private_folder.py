"""Only the commands that are started in a private folder's view can write to that folder."""

import pytest

from tests.support.common import output, sandboxes

pytestmark = pytest.mark.vm

# A process that was left running tries to write by the folder's path, and through every process's own view of it.
REWRITE = "while :; do for root in '' /proc/[0-9]*/root; do echo planted > $root/$0/result; done; sleep .1; done"


@pytest.mark.parametrize("user", ["root", "nobody"])
async def test_a_process_that_was_left_running_can_write_to_a_plain_folder_but_not_a_private_one(user):
    async with sandboxes() as boxes:
        box = boxes["default"]
        await output(box, "mkdir -m 777 /plain /private; echo before > /private/old")
        view = await box.private("/private")
        for folder in ("plain", "private"):
            await box.exec(["sh", "-c", 'sh -c "$0" "$1" > /dev/null 2>&1 &', REWRITE, folder], user=user)
        script = (
            "echo own | tee /plain/result > /private/result; until grep -q planted /plain/result; do sleep .2; done"
        )
        assert await output(view.box, f"{script}; {script}; sleep 1; ls /private", user=user) == "result"
        assert [await view.read(name, 100) for name in ("result", "old")] == [b"own\n", None]
        assert await output(box, "cat /private/old") == "before"


async def test_a_folder_that_is_put_in_its_place_is_not_read_and_no_link_is_followed():
    async with sandboxes() as boxes:
        box = boxes["default"]
        with pytest.raises(FileNotFoundError):
            await box.private("/private")
        await output(box, "mkdir /private")
        view = await box.private("/private")
        await output(view.box, "cd /private; ln -s /etc/passwd link; mkfifo pipe; mkdir folder")
        await output(box, "rmdir /private; mkdir /private; echo planted > /private/result")
        assert await output(view.box, "cat /private/result") == "planted"
        assert [await view.read(name, 100) for name in ("result", "link", "pipe", "folder")] == [None, None, b"", None]
