"""A model of the ranks around the real state machine, and a search through all that they can do.

Each rank is the machine's state, an icefall-style loop, and what the machine's actions do to batches, gradients and
DDP. Ranks affect each other only in collectives. So each runs alone, along every choice that it has, until it waits in
one. If they then wait in different ones, they would wait for ever.
"""

import functools
import gc
import itertools
from typing import Any, NamedTuple

from safetrain.errors import GaveUp
from safetrain.protocol.ballots import Ballot, count

RANKS, BATCHES = 3, 3


class Violation(Exception):
    pass


class Setting(NamedTuple):
    """What stays the same for a whole run."""

    gate: bool = False  # DDP broadcasts buffers in forward
    window: int = 1  # batches in one optimizer step
    validates: bool = False  # after the first and the third batch, with an all-reduce of the loop's own


class Rank(NamedTuple):
    machine: Any
    todo: tuple  # the names of the methods of `Model` that are to run, with their arguments
    position: int = 0
    exhausted: bool = False
    batch: int | None = None  # in hand
    held: bool = False  # the next fetch gives it again
    salvaged: bool = False
    fault: bool = False  # this rank has one to report
    bad: bool = False  # the batch in hand would harm the weights
    dirty: bool = False  # a forward pass has changed the model's state, and has been neither rewound nor kept
    reducing: bool = False  # DDP expects a backward pass
    gradients: tuple = ()  # the batches in them, with None for one that is bad
    earlier: tuple = ()
    void: bool = False
    news: bool = False
    index: int = 0
    count: int = 0  # the loop's batch_idx_train
    count_before: int = 0
    trained: tuple = ()
    explained: frozenset = frozenset()  # batches that an event accounts for, or that the loop itself passed over
    saved: int | None = None
    ending: str | None = None


def then(rank, *steps, **changes):
    return rank._replace(
        todo=tuple(step if isinstance(step, tuple) else (step,) for step in steps) + rank.todo, **changes
    )


class Model:
    """Each method takes a rank and yields what it may become. `wait` and `vote` are the collectives."""

    def __init__(self, machine, setting):
        self.machine, self.setting = machine, setting
        self.actions_seen = set()

    def send(self, rank, event, ballot=Ballot()):  # noqa: B008
        state, actions = self.machine.advance(rank.machine, self.machine.Event[event], ballot)
        self.actions_seen.update(each for each in actions if not isinstance(each, Ballot))
        yield then(rank, *map(self._step_for, actions), machine=state)

    def _step_for(self, action):
        if isinstance(action, Ballot):
            return "vote", action
        return ("answer", action.name) if isinstance(action, self.machine.Answer) else (action.name.lower(),)

    # The loop

    def answer(self, rank, answer):
        """What follows in `todo` is the code that made the call."""
        if answer == "REENTER":
            yield rank._replace(todo=(("send", "ENTER"), ("top",)))
        elif answer in ("FINISH", "NO_BATCH"):
            yield rank._replace(todo=(("send", "ENTER"),) * (answer == "FINISH") + (("leave",),))
        elif answer in ("ROLL_BACK", "STOP", "PREEMPT"):
            gather = () if answer == "PREEMPT" else (("wait", answer),)
            yield rank._replace(todo=(*gather, ("end", answer)))
        elif answer == "VETO":
            yield rank._replace(todo=(("send", "VETOED"), *rank.todo[1:]))
        elif answer == "UNGUARDED":
            raise Violation("a call of the loop went unguarded")
        else:
            yield rank

    def top(self, rank):
        yield then(rank, ("send", "NEXT"), "got_batch")

    def got_batch(self, rank):
        counted = rank._replace(count=rank.count + 1)
        yield then(counted, ("send", "LOSS"), "got_loss")
        yield then(rank, "top")  # the loop's own `continue`
        yield then(rank, "leave")  # and its own `break`
        yield then(counted, ("send", "ERROR", Ballot(faults=1)), fault=True)

    def got_loss(self, rank):
        if rank.void:
            yield then(rank, "after_backward")
            return
        yield then(rank, ("send", "BACKWARD"), "after_backward")
        yield then(rank, "top")
        yield then(rank, "leave")
        yield then(rank, ("send", "OUT_OF_MEMORY", Ballot(faults=1)), fault=True)

    def after_backward(self, rank):
        if not rank.void and rank.index % self.setting.window == 0:
            if None in rank.gradients:
                raise Violation("a bad step reached the optimizer")
            rank = rank._replace(trained=rank.trained + rank.gradients, gradients=())
        if self.setting.validates and rank.index % 2:
            yield then(rank, ("wait", "validation"), "end_of_step")
            yield then(rank, ("wait", "validation"), "end_of_step", news=True)
        else:
            yield then(rank, "end_of_step")

    def end_of_step(self, rank):
        yield then(rank, "top")
        yield then(rank, "leave")
        if not rank.void:
            yield then(rank, ("send", "DIVERGED"))

    def leave(self, rank):
        yield then(rank, ("send", "RETURN"), ("end", "FINISHED"))

    def end(self, rank, ending):
        yield rank._replace(todo=(), ending=ending)

    # The actions

    def fetch(self, rank):
        rank, ballot = rank._replace(fault=False, bad=False), Ballot(news=rank.news)
        if rank.held:
            yield then(rank, ("send", "FETCHED", ballot), held=False)
            return
        yield then(rank, ("send", "FETCHED", ballot._replace(ended=1)), batch=None, exhausted=True)
        if rank.position < BATCHES and not rank.exhausted:
            rank = rank._replace(batch=rank.position, position=rank.position + 1, salvaged=False)
            for request in ({}, {"save": 1}, {"stop": 1}):
                yield then(rank, ("send", "FETCHED", ballot._replace(**request)))
            yield then(rank, ("send", "FETCHED", ballot._replace(passed=1)), bad=True)
            yield from self._faults(rank, "FETCHED")

    def _faults(self, rank, event):
        for fatal in (0, 1):
            yield then(rank, ("send", event, Ballot(faults=1, fatal=fatal)), fault=True, bad=True)

    def discard_batch(self, rank):
        yield rank

    def drop_culprits(self, rank):
        yield rank._replace(held=True, salvaged=True)

    def pass_over_batch(self, rank):
        yield rank._replace(position=rank.position + 1)

    def exchange_news(self, rank):
        yield then(rank, ("wait", "news"), news=False) if rank.machine.tally.news else rank

    def save(self, rank):
        yield then(rank, ("wait", "save"), saved=rank.batch if rank.machine.tally.stop else None)

    def save_for_restart(self, rank):
        yield then(rank, ("wait", "save"), saved=rank.batch)

    def prepare_close(self, rank):
        yield then(rank, ("send", "CLOSING", Ballot(news=rank.news)))

    def begin_step(self, rank):
        if rank.bad or rank.batch is None:
            raise Violation("the loop got a bad batch")
        yield rank._replace(index=rank.index + 1, count_before=rank.count)

    def forward(self, rank):
        if rank.dirty:
            raise Violation("a failed forward pass has left its trace")
        rank = rank._replace(fault=False, dirty=True)
        yield from self._faults(rank, "FORWARDED")  # before it calls the model
        yield then(rank, ("send", "AT_GATE"), "call_model") if self.setting.gate else then(rank, "call_model")

    def call_model(self, rank):
        yield then(rank, *[("wait", "broadcast")] * self.setting.gate, "model_returned")

    def model_returned(self, rank):
        yield then(rank, ("send", "FORWARDED", Ballot(needs_backward=1)), reducing=True)
        yield from self._faults(rank._replace(reducing=True), "FORWARDED")

    def backward(self, rank):
        rank = rank._replace(earlier=rank.gradients)
        for bad in {rank.bad, True}:
            yield then(rank, ("wait", "reduce"), "reduced", bad=bad)
        yield from self._faults(rank._replace(gradients=(*rank.gradients, None)), "BACKWARD_FAILED")

    def reduced(self, rank):
        """`_resolve` has put the sum into the gradients."""
        yield then(rank, ("send", "BACKWARD_DONE", Ballot(bad_gradients=None in rank.gradients)))

    def finish_reduction(self, rank):
        yield then(rank, ("wait", "reduce"), bad=True) if rank.reducing else rank

    def abandon_backward(self, rank):
        """Its zeros spoil the sum for the others, and its own gradients stay as they are."""
        yield then(rank, ("wait", "reduce"), ("put_gradients", rank.gradients), bad=True) if rank.reducing else rank

    def put_gradients(self, rank, gradients):
        yield rank._replace(gradients=gradients)

    def reset_reducer(self, rank):
        yield then(rank, ("wait", "barrier"), reducing=False) if rank.reducing else rank

    def restore_gradients(self, rank):
        yield rank._replace(gradients=rank.earlier)

    def finish_pass(self, rank):
        yield rank._replace(reducing=False, dirty=False, earlier=())

    def rewind(self, rank):
        if rank.reducing and rank.machine.ballot.phase.name in ("BACKWARD", "TRACE"):
            raise Violation("DDP was not reset after a failed backward pass")
        yield rank._replace(reducing=False, dirty=False, earlier=())

    def back_out(self, rank):
        yield rank._replace(index=rank.index - 1, count=rank.count_before)

    def hold_updates(self, rank):
        yield rank._replace(void=True)

    def end_step(self, rank):
        yield then(rank, "back_out", void=False) if rank.void else rank

    def trace_gradient(self, rank):
        for own in {False, rank.bad}:
            yield then(rank, ("send", "TRACED", Ballot(faults=own)), fault=own)

    def blame_all(self, rank):
        yield rank._replace(fault=True)

    blame_loop = blame_all

    def assess_redo(self, rank):
        for must_reenter in (0, 1):
            yield then(rank, ("send", "ASSESSED", Ballot(must_reenter=must_reenter)))

    def swap_batch(self, rank):
        if rank.machine.serving.name not in ("LOSS", "BACKWARD"):
            raise Violation("a step was redone outside the loop's call")
        yield rank

    def report_step_failure(self, rank):
        yield then(rank, ("wait", "failure"))

    report_load_failure = report_step_failure

    def report_uneven(self, rank):
        """The event says that the epoch ends early, or that a step is passed over."""
        tally = rank.machine.tally
        lost = range(BATCHES) if tally.ended or tally.closed else [rank.batch]
        yield rank._replace(explained=rank.explained | set(lost))

    def report_drop(self, rank):
        yield rank._replace(explained=rank.explained | {rank.batch}, dirty=False, reducing=False)

    # These change nothing that the model has. Starting the data over is a new run of it.
    check_divergence = begin_call = accept_forward = commit = prepare_split = start_over = discard_batch

    # The search

    def _run_alone(self, rank):
        """Each way in which `rank` can come to its next collective, or to its end."""
        waiting, pending = set(), [rank]
        while pending:
            rank = pending.pop()
            if rank.ending:  # what no longer matters is forgotten, so that states that are alike become the same
                closed = Ballot(closed=rank.machine.ballot.closed)
                waiting.add(rank._replace(machine=self.machine.State(RANKS, ballot=closed), fault=False, bad=False))
            elif rank.todo[0][0] in ("wait", "vote"):
                is_vote = rank.todo[0][0] == "vote"
                waiting.add(rank._replace(machine=rank.machine._replace(tally=Ballot())) if is_vote else rank)
            else:
                name, *arguments = rank.todo[0]
                pending += getattr(self, name)(rank._replace(todo=rank.todo[1:]), *arguments)
        return tuple(waiting)

    def _resolve(self, ranks):
        """What all ranks may be after the collective that they wait in."""
        places = {rank.ending or (rank.todo[0] if rank.todo[0][0] == "wait" else "vote") for rank in ranks}
        if len(places) > 1:
            raise Violation(f"ranks wait for ever, in {sorted(map(str, places))}")
        (place,) = places
        if ranks[0].ending:
            _check_end(ranks)
            return
        after = [rank._replace(todo=rank.todo[1:]) for rank in ranks]
        if place == "vote":
            try:
                tally = count([rank.todo[0][1] for rank in ranks])
            except GaveUp as error:
                raise Violation(str(error)) from None
            yield [self._tallied(rank, tally) for rank in after]
        elif place == ("wait", "reduce"):
            if len({(rank.batch, rank.index) for rank in ranks}) > 1:
                raise Violation("ranks reduce different steps")
            batch = None if any(rank.bad for rank in ranks) else ranks[0].batch
            if batch is not None and batch in ranks[0].trained + ranks[0].gradients:
                raise Violation("a batch was trained twice")
            yield [rank._replace(gradients=(*rank.gradients, batch)) for rank in after]
        elif place == ("wait", "failure"):
            if not any(rank.fault for rank in ranks):
                raise Violation("a failure has no fault")
            yield [then(rank, ("send", "SKIP"), explained=rank.explained | {rank.batch}) for rank in after]
            if not ranks[0].salvaged:
                yield [then(rank, ("send", "SALVAGE")) for rank in after]
                yield [then(rank, ("send", "SPLIT")) for rank in after]
            yield [then(rank, ("send", "RESTART")) for rank in after]
        else:
            yield after

    def _tallied(self, rank, tally):
        """Equal sequence numbers have been checked. Setting them back lets states that are alike be the same."""
        return then(rank, ("send", "TALLY", tally._replace(sequence=0)), machine=rank.machine._replace(sequence=0))

    def explore(self):
        """Raises `Violation`. Returns the number of states, and how runs have ended."""
        start = Rank(self.machine.State(RANKS), (("send", "ENTER"), ("top",)))
        numbers, ranks, seen, path, endings = {}, [], set(), set(), set()

        def number(rank):
            if numbers.setdefault(rank, len(ranks)) == len(ranks):
                ranks.append(rank)
            return numbers[rank]

        @functools.cache
        def options(rank):
            return tuple(sorted(map(number, self._run_alone(rank))))

        def visit(choices):
            """`choices` has each rank's options. The ranks run the same code, so their order does not matter."""
            if choices in path:
                raise Violation("ranks go round in a circle")
            if choices in seen:
                return
            path.add(choices)
            for waiting in {tuple(sorted(each)) for each in itertools.product(*choices)} - seen:
                endings.add(ranks[waiting[0]].ending)
                for after in self._resolve([ranks[each] for each in waiting]):
                    visit(tuple(sorted(map(options, after))))
                seen.add(waiting)
            path.remove(choices)
            seen.add(choices)

        gc.disable()  # which would take half of the time
        try:
            visit((options(start),) * RANKS)
        finally:
            gc.enable()
        return len(seen), endings - {None}


def _check_end(ranks):
    ending = ranks[0].ending
    if ending == "STOP":
        return
    if len({rank.trained for rank in ranks}) > 1:
        raise Violation("ranks have trained different batches")
    if ending == "ROLL_BACK":  # which restores all but the position
        if len({rank.position for rank in ranks}) > 1 and not any(rank.exhausted for rank in ranks):
            raise Violation("ranks go on from different positions")
        return
    if len({(rank.gradients, rank.index, rank.saved) for rank in ranks}) > 1 or None in ranks[0].gradients:
        raise Violation("ranks disagree on where they are")
    all_broke = all(rank.machine.ballot.closed and rank.index > len(rank.trained + rank.gradients) for rank in ranks)
    if len({rank.count for rank in ranks}) > 1 and not all_broke:
        raise Violation("ranks have counted different steps")
    if ending == "PREEMPT" and ranks[0].index > len(ranks[0].trained + ranks[0].gradients) + len(ranks[0].explained):
        raise Violation("the saved state counts a step that was not trained")
    if ending == "PREEMPT" and ranks[0].saved != ranks[0].batch:
        raise Violation("the run stopped without saving")
    for rank in ranks:  # any of them may be rank 0, which writes the events
        in_hand = {rank.batch} if ending == "PREEMPT" or all_broke else set()
        if set(range(max(each.position for each in ranks))) - {
            *rank.trained,
            *rank.gradients,
            *rank.explained,
            *in_hand,
        }:
            raise Violation("a batch was lost without an event")
