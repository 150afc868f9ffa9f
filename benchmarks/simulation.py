"""Run the real scheduler on a simulated clock.

Usage: python -m benchmarks.simulation. docs/reference/performance.md gives the method and the latest figures.
"""

import heapq
import itertools
import random
import time
from dataclasses import dataclass

from vmsweep.driver.jobs.scheduler import Fetch, Group, Room, Scheduler, Start, Supply

NODES, SLOTS, NODE_MIB = 1000, 16, 120_000
EPISODES, IMAGES = 1_000_000, 349
LOST_PER_HOUR = 0.05
EPISODE_SECONDS, GRADE_SECONDS = (60, 600), (20, 100)
PULL_SECONDS, REPLACE_SECONDS = 90, 120
NOTHING = Room()


@dataclass(frozen=True, slots=True)
class Job:
    snapshot: str
    grading: bool = False
    reserved: Room = NOTHING
    alone: bool = False
    avoid: tuple = ()


class Simulation:
    """This is a discrete-event simulation of a cluster, in which each episode is followed by one grade job."""

    def __init__(self):
        self.random = random.Random(0)
        self.now = 0.0
        self.agenda = []  # This heap holds the future events.
        self.order = itertools.count()
        self.unsupplied = {}
        for number in range(IMAGES):
            image, size = f"image {number}", EPISODES // IMAGES
            if number < EPISODES % IMAGES:
                size += 1
            self.unsupplied[Group(frozenset([image]), size)] = itertools.repeat(Job(image), size)
        self.scheduler = Scheduler(self.unsupplied)
        self.running = {}  # This has each node's running jobs.
        self.ready_at = {}  # This says, for each node, when the pull of each of its images ends.
        self.begun = 0
        self.finished = 0
        self.decisions = 0
        self.pulls = 0
        self.lost = 0
        self.useful = []  # This has the start and the end of the work of each job that finished.
        self.scheduler_seconds = 0.0
        self.emptied_at = None  # At this time the last waiting episode started.
        for _ in range(NODES):
            self.add_node()
        self.schedule_loss()

    def schedule(self, seconds, action, *arguments):
        heapq.heappush(self.agenda, (self.now + seconds, next(self.order), action, *arguments))

    def schedule_loss(self):
        self.schedule(self.random.expovariate(NODES * LOST_PER_HOUR / 3600), self.lose_node)

    def add_node(self):
        node = f"node {next(self.order)}"
        self.running[node] = {}
        self.ready_at[node] = {}
        self.timed(self.scheduler.add_node, node, SLOTS, NODE_MIB)

    def lose_node(self):
        node = self.random.choice(list(self.running))
        self.lost += 1
        self.timed(self.scheduler.remove_node, node)
        for start, _ in self.running.pop(node).values():
            if not start.job.grading:
                self.begun -= 1
            self.timed(self.scheduler.put_urgent, start.job, start.group)
        self.schedule(REPLACE_SECONDS, self.add_node)
        self.schedule_loss()

    def pull(self, node, image):
        """Start to pull the image if the node lacks it, and return the time at which the node can use it."""
        if image not in self.ready_at[node]:
            self.ready_at[node][image] = self.now + PULL_SECONDS
            self.pulls += 1
        return max(self.now, self.ready_at[node][image])

    def start(self, start):
        self.decisions += 1
        if not start.job.grading:
            self.begun += 1
        if self.begun == EPISODES:
            self.emptied_at = self.emptied_at or self.now
        working = self.pull(start.node, start.job.snapshot)
        number = next(self.order)
        self.running[start.node][number] = start, working
        seconds = self.random.uniform(*(GRADE_SECONDS if start.job.grading else EPISODE_SECONDS))
        self.schedule(working - self.now + seconds, self.finish, start.node, number)

    def finish(self, node, number):
        if node in self.running:
            start, working = self.running[node].pop(number)
            self.useful.append((working, self.now))
            self.timed(self.scheduler.release, start)
            if start.job.grading:
                self.finished += 1
            else:
                self.timed(self.scheduler.put_urgent, Job(start.job.snapshot, grading=True), start.group)

    def timed(self, function, *arguments):
        """Call a function, and count the real time that it takes as the scheduler's."""
        began = time.perf_counter()
        result = function(*arguments)
        self.scheduler_seconds += time.perf_counter() - began
        return result

    def assign(self):
        steps = []
        for step in self.scheduler.assign():
            if not isinstance(step, Supply):
                steps.append(step)
            elif job := next(self.unsupplied[step.group], None):
                step.group.supply(job)
        return steps

    def run(self):
        while self.finished < EPISODES:
            for step in self.timed(self.assign):
                if isinstance(step, Start):
                    self.start(step)
                elif isinstance(step, Fetch):
                    self.pull(step.node, *step.images)
            self.now, _, action, *arguments = heapq.heappop(self.agenda)
            action(*arguments)

    def utilization(self, until):
        """Return the share of all slots' time, up to `until`, that went into jobs that finished."""
        return sum(min(end, until) - start for start, end in self.useful if start < until) / (NODES * SLOTS * until)


if __name__ == "__main__":
    simulation = Simulation()
    simulation.run()
    print(f"{simulation.now / 3600:.1f} simulated hours; {simulation.lost} nodes lost")
    until_empty, in_all = simulation.utilization(simulation.emptied_at), simulation.utilization(simulation.now)
    print(f"Slots in useful work: {until_empty:.1%} until the queue empties, {in_all:.1%} in all")
    print(f"Pulls per image: {simulation.pulls / IMAGES:.1f}")
    print(f"Decisions a second: {simulation.decisions / simulation.scheduler_seconds:,.0f}")
