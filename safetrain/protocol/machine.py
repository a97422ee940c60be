"""The guarded step. The loop asks for a batch, a loss and a backward pass, and never sees one that failed.

`advance` takes a state and an event, and returns the next state and the actions to carry out. The last action either
leads to the next event, or answers the loop. A `Ballot` among the actions is a vote, whose event is `TALLY`.
docs/architecture.md has the diagram, and tests/protocol checks every state that three ranks can reach.
"""

import enum
from enum import auto
from typing import NamedTuple

from safetrain.protocol.ballots import Ballot, VotePhase


class Stage(enum.Enum):
    """How far the loop has come in its step."""

    IDLE = auto()
    FETCHED = auto()
    FORWARDED = auto()  # DDP now expects a backward pass
    DONE = auto()
    VOID = auto()  # a bad last batch has no successor: the loop finishes the step with every update held


class Event(enum.Enum):
    # What the loop does.
    ENTER = auto()
    NEXT = auto()
    LOSS = auto()
    BACKWARD = auto()
    RETURN = auto()
    ERROR = auto()
    OUT_OF_MEMORY = auto()
    DIVERGED = auto()
    # What an action leads to.
    TALLY = auto()
    FETCHED = auto()
    AT_GATE = auto()
    VETOED = auto()
    FORWARDED = auto()
    BACKWARD_DONE = auto()
    BACKWARD_FAILED = auto()
    TRACED = auto()
    ASSESSED = auto()
    SKIP = auto()
    SALVAGE = auto()
    SPLIT = auto()
    RESTART = auto()  # the process is at fault, and not the batch
    CLOSING = auto()


class Action(enum.Enum):
    """runtime/step.py carries out each of them in the method of its name, which says what it does."""

    CHECK_DIVERGENCE = auto()
    FETCH = auto()
    START_OVER = auto()
    DISCARD_BATCH = auto()
    DROP_CULPRITS = auto()
    PREPARE_SPLIT = auto()
    EXCHANGE_NEWS = auto()
    SAVE = auto()
    SAVE_FOR_RESTART = auto()
    BEGIN_STEP = auto()
    BEGIN_CALL = auto()
    FORWARD = auto()
    ACCEPT_FORWARD = auto()
    BACKWARD = auto()
    FINISH_REDUCTION = auto()
    ABANDON_BACKWARD = auto()
    RESET_REDUCER = auto()
    RESTORE_GRADIENTS = auto()
    FINISH_PASS = auto()
    COMMIT = auto()
    END_STEP = auto()
    REWIND = auto()
    BACK_OUT = auto()
    TRACE_GRADIENT = auto()
    BLAME_ALL = auto()
    BLAME_LOOP = auto()
    ASSESS_REDO = auto()
    SWAP_BATCH = auto()
    HOLD_UPDATES = auto()
    PASS_OVER_BATCH = auto()
    REPORT_LOAD_FAILURE = auto()
    REPORT_STEP_FAILURE = auto()
    REPORT_UNEVEN = auto()
    REPORT_DROP = auto()
    PREPARE_CLOSE = auto()


class Answer(enum.Enum):
    """How the call that the loop made ends."""

    GO_ON = auto()  # with the batch, the loss or the model's output
    UNGUARDED = auto()  # the call is no part of a step, or the error is none that a skip cures
    BLANK = auto()  # with a loss that weighs nothing
    NO_BATCH = auto()
    VETO = auto()  # leave the loss function without calling the model
    # With these, all ranks leave the loop together.
    REENTER = auto()
    FINISH = auto()
    ROLL_BACK = auto()
    PREEMPT = auto()
    STOP = auto()


class State(NamedTuple):
    world_size: int
    has_result: bool = False  # a good one, whose shape a blank loss can take
    stage: Stage = Stage.IDLE
    serving: Event = Event.ENTER  # the loop's call that is being answered
    batches: int = 0  # given to the loop since it was entered, counted up to 2
    sequence: int = 0
    ballot: Ballot = Ballot()  # this rank's last
    tally: Ballot = Ballot()


Result = tuple[State, tuple[Action | Ballot | Answer, ...]]
A = Action
_NEXT_BATCH = A.END_STEP, A.CHECK_DIVERGENCE, A.FETCH
_BEFORE_A_RETRY = {
    Event.SKIP: (A.DISCARD_BATCH,),
    Event.SALVAGE: (A.DROP_CULPRITS,),
    Event.SPLIT: (A.DROP_CULPRITS, A.PREPARE_SPLIT),
}
_VOTES = {
    Event.FETCHED: VotePhase.FETCH,
    Event.AT_GATE: VotePhase.GATE,
    Event.FORWARDED: VotePhase.FORWARD,
    Event.BACKWARD_DONE: VotePhase.BACKWARD,
    Event.TRACED: VotePhase.TRACE,
    Event.ASSESSED: VotePhase.REDO,
}


def advance(state: State, event: Event, ballot: Ballot = Ballot()) -> Result:  # noqa: B008
    """`ballot` has what this rank has found, or with `TALLY` what all have."""
    if event in _VOTES:
        return _vote(state, _VOTES[event], ballot)
    match event:
        case Event.TALLY if state.ballot.phase == VotePhase.GATE:
            return state._replace(tally=ballot), (Answer.VETO if ballot.bad else Answer.GO_ON,)
        case Event.TALLY:
            return _counted(state._replace(tally=ballot))
        case Event.VETOED:
            return _counted(state)
        case Event.BACKWARD_FAILED:
            return _vote(state, VotePhase.BACKWARD, ballot, A.FINISH_REDUCTION)
        case Event.CLOSING:
            return _vote(state, VotePhase.CLOSE, ballot._replace(closed=1))
        case Event.SKIP | Event.SALVAGE | Event.SPLIT:
            if state.tally.must_reenter:
                return _leave(state, *_BEFORE_A_RETRY[event], A.BACK_OUT, Answer.REENTER)
            return state, (*_BEFORE_A_RETRY[event], A.FETCH)
        case Event.RESTART:
            undo = A.EXCHANGE_NEWS if state.stage is Stage.IDLE else A.BACK_OUT
            return _leave(state, undo, A.SAVE_FOR_RESTART, Answer.PREEMPT)
    return _called(state._replace(serving=event), event, ballot)


def _called(state: State, event: Event, ballot: Ballot) -> Result:
    stage = state.stage
    abandon = (A.ABANDON_BACKWARD,) if stage is Stage.FORWARDED else ()
    commit = (A.COMMIT,) if stage is Stage.DONE else ()
    in_step = stage in (Stage.FETCHED, Stage.FORWARDED)
    match event:
        case Event.ENTER:
            return state._replace(stage=Stage.IDLE, batches=0), (A.END_STEP, Answer.GO_ON)
        case Event.NEXT if stage is Stage.VOID:
            return _leave(state, A.END_STEP, Answer.NO_BATCH)
        case Event.NEXT if in_step:  # the loop has a `continue` of its own
            return _vote(state, VotePhase.DROP, Ballot(dropped=1), *abandon)
        case Event.NEXT:
            return _leave(state, *commit, *_NEXT_BATCH)
        case Event.LOSS if stage is Stage.VOID:
            return state, (Answer.BLANK,)
        case Event.LOSS if stage is not Stage.IDLE:
            return state, (A.BEGIN_CALL, A.FORWARD)
        case Event.BACKWARD if stage is Stage.FORWARDED:
            return state, (A.BACKWARD,)
        case Event.RETURN if in_step:
            return state, (*abandon, A.PREPARE_CLOSE)
        case Event.RETURN:
            return _leave(state, *commit, A.END_STEP, A.CHECK_DIVERGENCE, A.PREPARE_CLOSE)
        case Event.ERROR | Event.OUT_OF_MEMORY if stage is Stage.FETCHED:
            return _vote(state, VotePhase.ERROR, ballot)
        case Event.OUT_OF_MEMORY if stage is Stage.FORWARDED:
            return _vote(state, VotePhase.ERROR, ballot, *abandon)
        case Event.DIVERGED:
            return _vote(state, VotePhase.DIVERGE, Ballot(diverged=1), *abandon)
    return state, (Answer.UNGUARDED,)


def _counted(state: State) -> Result:
    tally, phase = state.tally, state.ballot.phase
    # Once all ranks have passed the forward vote, all have sent their share of the reduction by the next vote.
    reduced = state.stage is Stage.FORWARDED and (phase == VotePhase.BACKWARD or phase >= VotePhase.DROP)
    reset = (A.RESET_REDUCER,) if reduced else ()
    if tally.fatal:
        return _leave(state, Answer.STOP)
    if tally.diverged:
        behind = phase >= VotePhase.DIVERGE and tally.phase == VotePhase.FETCH  # positions must stay equal
        return _leave(state, *reset, *[A.PASS_OVER_BATCH] * behind, Answer.ROLL_BACK)
    match phase:
        case VotePhase.FETCH:
            return _fetched(state)
        case VotePhase.FORWARD if not tally.bad:
            return _forwarded(state._replace(has_result=True))
        case VotePhase.BACKWARD if not tally.bad:
            return state._replace(stage=Stage.DONE), (A.FINISH_PASS, Answer.GO_ON)
        case VotePhase.BACKWARD if not (tally.faults or tally.closed or tally.dropped):
            return state, (*reset, A.RESTORE_GRADIENTS, A.TRACE_GRADIENT)
        case VotePhase.BACKWARD:
            return _failed(state, *reset, A.RESTORE_GRADIENTS)
        case VotePhase.TRACE:
            return _failed(state, *[A.BLAME_ALL] * (not tally.faults))
        case VotePhase.REDO:
            return state, (A.REPORT_STEP_FAILURE,)
        case VotePhase.DROP if tally.dropped == state.world_size:  # the loop's own business
            return _leave(state, *reset, A.REPORT_DROP, *_NEXT_BATCH)
        case VotePhase.DROP:
            return _failed(state, *reset, A.BLAME_LOOP)
        case VotePhase.CLOSE:
            return _closing(state, *reset)
    return _failed(state, *reset)


def _fetched(state: State) -> Result:
    tally, redoing = state.tally, state.stage is not Stage.IDLE
    if tally.overshot:
        return state, (A.START_OVER, A.FETCH)
    if tally.ended or tally.closed or tally.passed:
        discard = *_uneven(state), A.DISCARD_BATCH
        if not (tally.ended or tally.closed):
            return state, (*discard, A.FETCH)
        if not redoing:  # a loop that has had no batch would divide by its total of zero frames
            return state, (*discard, Answer.NO_BATCH if state.batches else Answer.FINISH)
        if state.batches == 1 or not state.has_result:
            return _leave(state, *discard, A.BACK_OUT, Answer.FINISH)
        return state._replace(stage=Stage.VOID), (*discard, A.HOLD_UPDATES, Answer.BLANK)
    if tally.faults:
        return state, (A.REPORT_LOAD_FAILURE,)
    if redoing:
        return state, (A.SWAP_BATCH, A.FORWARD)
    between = A.EXCHANGE_NEWS, *[A.SAVE] * bool(tally.save or tally.copy or tally.stop)
    if tally.stop:
        return state, (*between, Answer.PREEMPT)
    return state._replace(stage=Stage.FETCHED, batches=min(2, state.batches + 1)), (
        *between,
        A.BEGIN_STEP,
        Answer.GO_ON,
    )


def _forwarded(state: State) -> Result:
    if state.serving is Event.BACKWARD:  # a redo
        return state, (A.ACCEPT_FORWARD, A.BACKWARD)
    if state.ballot.needs_backward:
        return state._replace(stage=Stage.FORWARDED), (A.ACCEPT_FORWARD, Answer.GO_ON)
    if state.stage is Stage.FETCHED:
        return state._replace(stage=Stage.DONE), (A.ACCEPT_FORWARD, A.FINISH_PASS, Answer.GO_ON)
    return state, (A.ACCEPT_FORWARD, Answer.GO_ON)


def _failed(state: State, *first: Action) -> Result:
    if state.tally.closed:
        return _leave(state, *first, A.REWIND, A.BACK_OUT, *_uneven(state), Answer.FINISH)
    if state.serving in (Event.LOSS, Event.BACKWARD):
        return state, (*first, A.REWIND, A.ASSESS_REDO)
    # This rank's loop has left the step, so there is no call to redo it in.
    return _vote(state, VotePhase.REDO, Ballot(must_reenter=1), *first, A.REWIND)


def _closing(state: State, *first: Action) -> Result:
    """The other ranks take a closed one as the end of the data, and it waits until they have closed too."""
    if state.tally.closed == state.world_size:
        return _leave(state, *first, A.END_STEP, A.EXCHANGE_NEWS, Answer.GO_ON)
    undo = (A.REWIND, A.BACK_OUT) if state.stage is not Stage.IDLE else ()
    return _leave(state, *first, *undo, *_uneven(state), A.PREPARE_CLOSE)


def _uneven(state: State) -> tuple[Action, ...]:
    return (A.REPORT_UNEVEN,) if state.tally.ended + state.tally.closed < state.world_size else ()


def _vote(state: State, phase: VotePhase, ballot: Ballot, *first: Action) -> Result:
    ballot = Ballot(phase, state.sequence, *ballot[2:])
    return state._replace(sequence=state.sequence + 1, ballot=ballot), (*first, ballot)


def _leave(state: State, *actions: Action | Answer) -> Result:
    return state._replace(stage=Stage.IDLE), actions
