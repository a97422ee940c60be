"""A model of three ranks that run the real `Machine`. Their loop, their DDP and their network are a few lines each.

Ranks wait only for each other's messages, so the order in which they are scheduled changes nothing. One run for each
combination of events therefore covers all that can happen.
"""

import threading
from typing import NamedTuple

from safetrain.protocol.ballots import Ballot, VotePhase, count
from safetrain.protocol.machine import Machine, Skip

RANKS, BATCHES = 3, 2
FAULTS = ("load", "before_forward", "after_forward", "backward", "gradient")
MENDED = ("mended_before_forward", "mended_after_forward")  # faults that go once a cut has been dropped
EVENTS = (
    *FAULTS,
    *MENDED,
    "quarantined",
    "continue",
    "ended",
    "break_before",
    "break_after",
    "diverged",
    "fatal",
    "stop",
)


class Loop(NamedTuple):
    syncs_buffers: bool = True
    reduces: bool = True  # not so under `no_sync`
    shadows_backward: bool = True  # not so with SyncBatchNorm
    collective: str = ""  # the loop has one of its own, "before" its forward pass or "after" its backward pass
    passes: int = 1


class Deadlock(BaseException):
    pass


class Ended(BaseException):
    """The run ends, or is rolled back."""


class Network:
    """Each channel holds every rank's messages in order. Only one rank runs at a time, until it has to wait."""

    def __init__(self):
        self._sent = {channel: [[] for _ in range(RANKS)] for channel in ("votes", "ddp")}
        self._turns = [threading.Semaphore(0) for _ in range(RANKS)]
        self._can_run = {rank: lambda: True for rank in range(RANKS)}
        self._is_stuck = False

    def send(self, channel, rank, message):
        self._sent[channel][rank].append(message)
        return len(self._sent[channel][rank]) - 1

    def receive(self, channel, rank, number):
        self._can_run[rank] = lambda: all(len(own) > number for own in self._sent[channel])
        if not self._can_run[rank]():
            self._pass_on()
            self._turns[rank].acquire()
        if self._is_stuck:
            raise Deadlock
        return [own[number] for own in self._sent[channel]]

    def _pass_on(self):
        ready = [rank for rank, can_run in self._can_run.items() if can_run()]
        self._is_stuck = self._is_stuck or bool(self._can_run) and not ready
        for rank in (ready or list(self._can_run))[:1]:
            self._turns[rank].release()

    def run(self, ranks):
        def main(rank):
            self._turns[rank.rank].acquire()
            try:
                rank.train()
            except BaseException as error:
                rank.ending = error.args[0] if isinstance(error, Ended) else error
            del self._can_run[rank.rank]
            self._pass_on()

        threads = [threading.Thread(target=main, args=(rank,)) for rank in ranks]
        [thread.start() for thread in threads]
        self._pass_on()
        [thread.join() for thread in threads]


class Rank:
    """`event` is what happens to this rank, and at which batch."""

    def __init__(self, rank, network, loop, event, machine):
        self.rank, self.network, self.loop, self.event = rank, network, loop, event
        self.machine = machine(self, RANKS)
        self.position, self.batch, self.has_ended, self.wants_stop = 0, None, False, False
        self.unread, self.owes_reduction = [], False
        self.counted = self.counted_before = 0  # what the loop changes before its backward pass
        self.stepped, self.given_up, self.resets, self.ending = [], [], 0, "finished"

    def meets(self, *kinds):
        return self.event[0] in kinds and self.event[1] == self.batch

    def collective(self, name):
        names = self.network.receive("ddp", self.rank, self.network.send("ddp", self.rank, name))
        assert len(set(names)) == 1, names

    # The loop

    def train(self):
        while self.machine.next_step():
            try:
                if self.body() == "break":
                    break
            except Skip:
                if self.owes_reduction:
                    self.owes_reduction = False
                    self.collective("reduce")
                if self.meets(*MENDED) and self.machine.can_retry_alone:
                    self.rewind()
                    self.machine.retry_alone()
                    self.position, self.event = self.batch, ("", None)
                else:
                    self.machine.settle()
        self.machine.close()

    def body(self):
        if not self.fetch():
            return "break"
        self.counted += 1
        self.wants_stop |= self.meets("stop")
        if self.meets("break_before", "continue"):
            return self.event[0].removesuffix("_before")
        for number in range(self.loop.passes):
            self.train_once(is_last=number == self.loop.passes - 1)
        self.stepped.append(self.batch)
        self.fail_if("diverged", Ballot(diverged=1))
        self.own_collective("after")
        return "break" if self.meets("break_after") else None

    def fetch(self):
        while not self.has_ended:
            self.batch, self.position = self.position, self.position + 1
            ended = self.batch >= BATCHES or self.meets("ended")
            ballot = Ballot(faults=self.meets("load"), all_quarantined=self.meets("quarantined"), ended=ended)
            if not ballot.is_bad:
                return True
            self.has_ended |= self.machine.without_batch(ballot, can_retry=True)
        return False

    def train_once(self, is_last):
        machine, loop = self.machine, self.loop
        self.fail_if("before_forward", Ballot(faults=1), is_last)
        self.fail_if("mended_before_forward", Ballot(faults=1), is_last)
        self.own_collective("before")
        machine.before_pass()
        if loop.syncs_buffers:
            machine.announce_forward(syncs_buffers=True, with_grad=True)
            self.collective("buffers")
        self.fail_if("after_forward", Ballot(faults=1), is_last)
        self.fail_if("mended_after_forward", Ballot(faults=1), is_last)
        self.fail_if("fatal", Ballot(faults=1, fatal=1), is_last)
        if loop.reduces and not loop.shadows_backward:
            machine.before_collective()
        machine.before_backward(reduces=loop.reduces and loop.shadows_backward)
        if self.meets("backward") and is_last and loop.shadows_backward:
            self.owes_reduction = loop.reduces
            self.fail_if("backward", Ballot(faults=1))
        if loop.reduces:
            self.collective("reduce")
        machine.after_backward(Ballot(bad_gradients=self.meets("gradient") and is_last), is_last=is_last)

    def own_collective(self, place):
        if self.loop.collective == place:
            self.machine.before_collective()
            self.collective("own")

    def fail_if(self, kind, ballot, is_due=True):
        if self.meets(kind) and is_due:
            self.machine.fail(ballot)
            raise Skip

    # The machine's effects

    def announce(self, ballot):
        self.unread.append(self.network.send("votes", self.rank, ballot))

    def vote(self, ballot):
        self.announce(ballot)
        while self.unread:
            tally = count(self.network.receive("votes", self.rank, self.unread.pop(0)))
        return tally

    def gather(self):
        self.vote(Ballot(VotePhase.GATHER))

    def requests(self):
        return Ballot(stop=self.wants_stop)

    def meeting_is_due(self):
        return False

    def meet(self, tally):
        self.gather()
        if tally.stop:
            raise Ended("stopped")

    def begin(self):
        self.counted_before, self.batch = self.counted, None

    def commit(self, *, trained):
        pass

    def shadow(self, tally):
        self.collective("buffers" if tally.phase == VotePhase.FORWARD else "reduce")

    def reset_reducer(self, *, reduced):
        self.resets += 1
        if reduced:
            self.collective("barrier")

    def rewind(self):
        self.counted = self.counted_before

    def respond(self, tally):
        self.gather()
        if tally.diverged:
            raise Ended("rolled back")
        self.has_ended |= bool(tally.ended)
        if not (tally.ended or tally.closed):
            self.given_up.append(self.batch)

    def fatal_error(self):
        self.gather()
        return Ended("failed")


def problem_with(loop, events, machine=Machine):
    """What goes wrong when each rank meets its one of `events`, or None."""
    network = Network()
    ranks = [Rank(rank, network, loop, event, machine) for rank, event in enumerate(events)]
    network.run(ranks)
    if errors := [rank.ending for rank in ranks if not isinstance(rank.ending, str)]:
        return f"a rank waits for ever, or raises: {errors}"
    if len({(rank.ending, tuple(rank.stepped), tuple(rank.given_up), rank.resets) for rank in ranks}) > 1:
        return "the ranks disagree"
    first = ranks[0]
    harmless = ("stop", "break_after", "diverged", *(() if loop.shadows_backward else ("backward",)))
    bad = {batch for kind, batch in events if kind not in harmless}
    unmended = {rank.event[1] for rank in ranks if rank.event[0] not in harmless}
    if unmended & set(first.stepped):
        return "a bad step has reached the optimizer"
    if len(set(first.stepped)) < len(first.stepped) or set(first.stepped) & set(first.given_up):
        return "a batch was used twice"
    is_unanimous = len({(kind.startswith("break"), kind == "continue", batch) for kind, batch in events}) == 1
    if first.ending == "finished" and not is_unanimous and any(rank.counted != len(rank.stepped) for rank in ranks):
        has_own_breaks = all(kind.startswith("break") for kind, _ in events)
        return None if has_own_breaks else "a step that was given up has left a trace"
    if all(kind in (*FAULTS, *MENDED, "quarantined", "") for kind, _ in events):
        if first.ending != "finished" or sorted(first.stepped + first.given_up) != list(range(BATCHES)):
            return "a batch was lost without a word"
        if set(first.given_up) - bad:
            return "a good batch was given up"
    return None
