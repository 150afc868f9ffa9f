"""Inspect tasks such as users write, for the tests to run."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path

import psutil
from inspect_ai import Epochs, Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import SampleScore, Score, accuracy, grouped, mean, metric, scorer, stderr, value_to_float
from inspect_ai.solver import generate, solver
from inspect_ai.util import sandbox


@metric
def spread():
    def compute(scores: list[SampleScore]):
        values = [value_to_float()(each.score.value) for each in scores]
        return max(values) - min(values)

    return compute


@scorer(metrics=[spread(), accuracy(), stderr(), grouped(accuracy(), "parity")])
def by_epoch():
    async def score(state, target):
        return Score(value="C" if (state.sample_id + 1) * state.epoch % 3 == 0 else "I")

    return score


@scorer(metrics={"half": [mean()], "square": [mean(), stderr()]})
def two_values():
    async def score(state, target):
        return Score(value={"half": state.sample_id / 2, "square": state.epoch**2})

    return score


@task
def arithmetic(samples=5, prompt="Count."):
    """Give scores that depend only on the sample and the epoch, with several scorers, metrics and reducers."""
    return Task(
        dataset=[Sample(str(prompt), metadata={"parity": str(number % 2)}) for number in range(samples)],
        scorer=[by_epoch(), two_values(), by_epoch()],
        epochs=Epochs(3, ["mean", "max", "pass_at_2"]),
    )


def _first_time(marker):
    """Create a marker file, and tell whether this call was the first to do so, in any process."""
    with contextlib.suppress(FileExistsError):
        Path(marker).touch(exist_ok=False)
        return True
    return False


@solver
def misbehave():
    """Fail, crash, freeze or wait, as each sample's input asks. Marker files go in the current folder."""

    async def solve(state, generate):
        state.metadata.update(pid=os.getpid(), home=str(Path.home()))
        match state.input_text:
            case "fail once" if _first_time(f"failed-{state.model.name}"):
                raise ConnectionError("a passing fault")
            case "crash once" if _first_time("crashed"):
                os.kill(os.getpid(), signal.SIGKILL)
            case "always crash":
                await asyncio.sleep(1)
                os.kill(os.getpid(), signal.SIGKILL)
            case "freeze once" if _first_time("froze"):
                Path("frozen").write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGSTOP)
            case str(text) if text.startswith("slow"):
                await generate(state)
                await asyncio.sleep(3)
            case "fill the disk" if _first_time("filled"):
                with contextlib.suppress(OSError), open("disk/filler", "wb", buffering=0) as filler:
                    while True:
                        filler.write(bytes(1 << 20))
            case "always fail":
                raise ConnectionError("a lasting \x1b[31mfault")
            case "fail late" if not Path("mended").exists():
                await generate(state)
                raise ValueError("after the model's reply")
            case "wait":
                await generate(state)
                Path("waiting").touch()
                while not Path("go").exists():
                    await asyncio.sleep(0.05)
        return await generate(state)

    return solve


@scorer(metrics=[accuracy()])
def always_right():
    async def score(state, target):
        return Score(value=1)

    return score


@task
def troubled(inputs):
    """Make one sample for each input. `misbehave` lists the inputs that cause trouble."""
    names = [inputs] if isinstance(inputs, str) else inputs
    return Task(dataset=[Sample(name, id=name) for name in names], solver=misbehave(), scorer=always_right())


@solver
def take_turns(turns, seconds):
    """Call the model `turns` times. Swallow every exception from the model, as some benchmarks do."""

    async def solve(state, generate):
        if os.environ.get("SICK_NODE"):
            raise OSError("this node is sick")
        for _ in range(turns):
            with contextlib.suppress(Exception):
                state = await generate(state)
            await asyncio.sleep(seconds)
        return state

    return solve


@task
def chatty(samples=4, turns=1, seconds=0, time_limit=None):
    dataset = [Sample(f"Sample {number}.") for number in range(samples)]
    return Task(dataset, solver=take_turns(turns, seconds), scorer=always_right(), time_limit=time_limit)


@task
def on_the_host(where="task"):
    """Ask for Inspect's `local` sandbox, either for the whole task or for its sample."""
    return Task(
        dataset=[Sample("x", sandbox="local" if where == "sample" else None)],
        sandbox="local" if where == "task" else None,
    )


@solver
def run_input(shell="bash"):
    """Run the sample's input as a script, and swallow every exception, as some benchmarks do.

    If the sample's metadata has `kill_qemu`, kill the VM first, either "once" or "always".
    """

    async def solve(state, generate):
        with contextlib.suppress(Exception):
            await sandbox().exec(["true"])
            kill_qemu = state.metadata.get("kill_qemu")
            if kill_qemu == "always" or (kill_qemu and _first_time("killed")):
                for child in psutil.Process().children(recursive=True):
                    if child.name().startswith("qemu"):
                        child.kill()
            state.output.completion = (await sandbox().exec([shell, "-c", state.input_text])).stdout.strip()
        return state

    return solve


@solver
def prepare():
    async def solve(state, generate):
        if script := state.metadata.get("setup"):
            await sandbox().exec(["bash", "-c", script])
        return state

    return solve


@scorer(metrics=[accuracy()])
def reads_sandbox():
    async def score(state, target):
        await sandbox().write_file("probe", "x" * 100_000)
        return Score(value="C" if state.output.completion == target.text else "I")

    return score


@task
def in_docker():
    """Use a Docker sandbox, with one sample that works and one for each way to lose the sandbox."""
    samples = [
        Sample("cat given /tmp/made", id="files", target="ab", files={"given": "a"}, setup="printf b > /tmp/made"),
        Sample("echo ok", id="lost once", target="ok", metadata={"kill_qemu": "once"}),
        Sample("echo ok", id="always lost", target="ok", metadata={"kill_qemu": "always"}),
        Sample("kill 1; sleep 20", id="kills init", target=""),
        Sample("echo ok", id="bad set-up", target="ok", metadata={"setup": "kill 1; sleep 20"}),
    ]
    return Task(
        dataset=samples, setup=prepare(), solver=[generate(), run_input()], scorer=reads_sandbox(), sandbox="docker"
    )


@task
def in_images(files):
    """Make one sample for each Compose file."""
    samples = [Sample("sleep 5; echo ok", target="ok", sandbox=("docker", file)) for file in files]
    return Task(dataset=samples, solver=run_input("sh"), scorer=reads_sandbox())


@task
def sleeps_in_docker():
    return Task(dataset=[Sample("trap '' TERM; sleep 600")], solver=run_input(), sandbox="docker")


@task
def scripts(**by_name):
    """Run each script as a sample of that name. A sample passes if its script prints `ok`."""
    samples = [Sample(script, id=name, target="ok") for name, script in by_name.items()]
    return Task(dataset=samples, solver=[generate(), run_input()], scorer=reads_sandbox(), sandbox="docker")


@task
def gated(samples, free, gate):
    """Let the first `free` samples run, and make the others wait until the file `gate` exists."""

    @solver
    def wait():
        async def solve(state, generate):
            while state.sample_id > free and not os.path.exists(gate):
                await asyncio.sleep(0.1)
            return await generate(state)

        return solve

    return Task(dataset=[Sample("x") for _ in range(samples)], solver=wait(), scorer=always_right())
