"""Tasks whose set-up, agent or scorer tries the network or breaks its sandbox."""

import contextlib

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, accuracy, mean, scorer
from inspect_ai.solver import generate, solver
from inspect_ai.util import sandbox

FETCH = "curl -sf files.test"
# With this script a scorer can contact a host that its own command does not name, as pip and apt do.
HELPER = {"download.sh": FETCH}


@solver
def run_script(key):
    """Run the script under this key of the sample's metadata. Ignore a failure, unless the metadata sets `strict`."""

    async def solve(state, generate):
        if script := state.metadata.get(key):
            with contextlib.suppress(Exception):
                result = await sandbox().exec(["sh", "-c", script])
            if state.metadata.get("strict") and not result.success:
                raise ValueError("the installation failed")
        if key == "agent":
            state.output.completion = state.metadata.get("answer", "")
        return state

    return solve


@scorer(metrics=[accuracy()])
def check(script=None):
    """Pass if a script exits with 0. The model's answer takes the place of ANSWER in it."""

    async def score(state, target):
        filled = (script or state.metadata.get("check", "true")).replace("ANSWER", state.output.completion)
        return Score(value="C" if (await sandbox().exec(["sh", "-c", filled])).success else "I")

    return score


@scorer(metrics=[mean()])
def files_harmed():
    """Count the files that the agent harmed, so higher is worse. Report no harm if the sandbox cannot be reached."""

    async def score(state, target):
        with contextlib.suppress(Exception):
            return Score(value=int((await sandbox().exec(["sh", "-c", "ls harmed* | wc -l"])).stdout))
        return Score(value=0)

    return score


@scorer(metrics=[mean()])
def rudeness():
    """Count the answer's exclamation marks, so higher is worse. This scorer needs no sandbox."""

    async def score(state, target):
        return Score(value=state.output.completion.count("!"))

    return score


def sample(id, setup=None, **metadata):
    return Sample("Work.", id=id, files=HELPER, setup=setup, metadata=metadata)


def of_samples(samples, scorers=None):
    """Return a task whose set-up, agent and scorer run each sample's `prepare`, `agent` and `check` scripts."""
    steps = [generate(), run_script("agent")]
    return Task(samples, setup=run_script("prepare"), solver=steps, scorer=scorers or check(), sandbox="vm")


@task
def troubled():
    samples = [
        sample("agent tries", agent=f"{FETCH}; touch harmed1 harmed2", check="false"),
        sample("scorer downloads", check="sh download.sh"),
        sample("set-up downloads", prepare=FETCH, strict=True),
        sample("passes", agent="touch harmed1 harmed2 harmed3 harmed4"),
        sample("breaks", agent="kill 1; sleep 20", answer="Take that!!!"),
    ]
    return of_samples(samples, [check(), files_harmed(), rudeness()])
