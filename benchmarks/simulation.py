"""Run the real scheduler on a simulated clock.

Usage: python -m benchmarks.simulation. docs/reference/performance.md gives the method and the latest figures.
"""

import heapq
import itertools
import random
import time
from dataclasses import dataclass

from vmsweep.driver.jobs.scheduler import Fetch, Group, Scheduler, Start, Supply

NODES, SLOTS, NODE_MIB = 1000, 16, 120_000
EPISODES, IMAGES = 1_000_000, 349
LOST_PER_HOUR = 0.05
EPISODE_SECONDS, GRADE_SECONDS = (60, 600), (20, 100)
PULL_SECONDS, REPLACE_SECONDS = 90, 120


@dataclass(frozen=True, slots=True)
class Job:
    snapshot: str
    grading: bool = False
    memory_mib: int = 4608
    vms: int = 1
    alone: bool = False
    avoid: tuple = ()


class Simulation:
    def __init__(self):
        self.chance, self.now, self.agenda, self.order = random.Random(0), 0.0, [], itertools.count()
        sizes = {f"image {n}": EPISODES // IMAGES + (n < EPISODES % IMAGES) for n in range(IMAGES)}
        self.unsupplied = {Group(frozenset([i]), n): itertools.repeat(Job(i), n) for i, n in sizes.items()}
        self.scheduler = Scheduler(self.unsupplied)
        self.running, self.ready_at = {}, {}  # by node
        self.begun = self.finished = self.decisions = self.pulls = self.lost = 0
        self.useful, self.spent = [], 0.0
        self.emptied = None
        for _ in range(NODES):
            self.join()
        self.later(self.chance.expovariate(NODES * LOST_PER_HOUR / 3600), self.lose)

    def later(self, seconds, *action):
        heapq.heappush(self.agenda, (self.now + seconds, next(self.order), *action))

    def join(self):
        node = f"node {next(self.order)}"
        self.running[node], self.ready_at[node] = {}, {}
        self.decide(self.scheduler.add_node, node, SLOTS, NODE_MIB)

    def lose(self):
        node = self.chance.choice(list(self.running))
        self.lost += 1
        self.decide(self.scheduler.remove_node, node)
        for start, _ in self.running.pop(node).values():
            self.begun -= not start.job.grading
            self.decide(self.scheduler.put_first, start.job, start.group)
        self.later(REPLACE_SECONDS, self.join)
        self.later(self.chance.expovariate(NODES * LOST_PER_HOUR / 3600), self.lose)

    def pull(self, node, image):
        if image not in self.ready_at[node]:
            self.ready_at[node][image] = self.now + PULL_SECONDS
            self.pulls += 1
        return max(self.now, self.ready_at[node][image])

    def start(self, start):
        self.decisions += 1
        self.begun += not start.job.grading
        if self.begun == EPISODES:
            self.emptied = self.emptied or self.now
        working = self.pull(start.node, start.job.snapshot)
        self.running[start.node][number := next(self.order)] = start, working
        seconds = self.chance.uniform(*(GRADE_SECONDS if start.job.grading else EPISODE_SECONDS))
        self.later(working - self.now + seconds, self.finish, start.node, number)

    def finish(self, node, number):
        if node in self.running:
            start, working = self.running[node].pop(number)
            self.useful.append((working, self.now))
            self.decide(self.scheduler.release, start)
            self.finished += start.job.grading
            if not start.job.grading:
                self.decide(self.scheduler.put_first, Job(start.job.snapshot, grading=True), start.group)

    def decide(self, function, *arguments):
        began = time.perf_counter()
        result = function(*arguments)
        self.spent += time.perf_counter() - began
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
            for step in self.decide(self.assign):
                if isinstance(step, Start):
                    self.start(step)
                elif isinstance(step, Fetch):
                    self.pull(step.node, *step.images)
            self.now, _, action, *arguments = heapq.heappop(self.agenda)
            action(*arguments)

    def use(self, until):
        return sum(min(end, until) - start for start, end in self.useful if start < until) / (NODES * SLOTS * until)


if __name__ == "__main__":
    simulation = Simulation()
    simulation.run()
    print(f"{simulation.now / 3600:.1f} simulated hours; {simulation.lost} nodes lost")
    print(f"Slots in useful work: {simulation.use(simulation.emptied):.1%} until the queue empties, ", end="")
    print(f"{simulation.use(simulation.now):.1%} in all")
    print(f"Pulls per image: {simulation.pulls / IMAGES:.1f}")
    print(f"Decisions a second: {simulation.decisions / simulation.spent:,.0f}")
