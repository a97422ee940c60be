"""Every state that 3 ranks can reach on 3 batches, with any fault in any phase on any rank. model.py has the rules."""

import inspect
import types

import pytest

from safetrain.protocol import machine
from safetrain.runtime import step
from tests.protocol.model import Model, Setting, Violation

PLAIN, DEMANDING = Setting(validates=True), Setting(gate=True, window=2, validates=True)


@pytest.mark.parametrize("setting", [PLAIN, DEMANDING])
def test_no_reachable_state_breaks_a_promise(setting):
    model = Model(machine, setting)
    states, endings = model.explore()
    assert states > 50_000 and endings == {"FINISHED", "PREEMPT", "ROLL_BACK", "STOP"}
    # Starting the data over begins a new run of the model, and no call of its loop is outside a step.
    unseen = {machine.Action.START_OVER, machine.Answer.UNGUARDED, *[machine.Answer.VETO] * (not setting.gate)}
    assert {*machine.Action, *machine.Answer} - model.actions_seen == unseen


def test_the_runtime_runs_this_machine_and_has_a_method_for_each_action():
    assert step.machine is machine
    assert all(inspect.isfunction(getattr(step.Step, f"_{action.name.lower()}")) for action in machine.Action)


BUGS = [
    ("VotePhase.BACKWARD, ballot, A.FINISH_REDUCTION)", "VotePhase.BACKWARD, ballot)", "wait for ever"),
    ("Ballot(dropped=1), *abandon)", "Ballot(dropped=1))", "wait for ever"),
    ("Answer.VETO if ballot.bad else Answer.GO_ON", "Answer.GO_ON", "wait for ever"),
    ("reset = (A.RESET_REDUCER,) if reduced else ()", "reset = ()", "not reset"),
    ("_failed(state, *reset, A.RESTORE_GRADIENTS)", "_failed(state, *reset)", "optimizer|disagree"),
    (
        "case VotePhase.BACKWARD if not tally.bad:",
        "case VotePhase.BACKWARD if not (tally.faults or tally.closed or tally.dropped):",
        "optimizer|disagree",
    ),
    (
        "case VotePhase.FORWARD if not tally.bad:",
        "case VotePhase.FORWARD if not state.ballot.bad:",
        "wait for ever|out of step",
    ),
    ("(*first, A.REWIND, A.ASSESS_REDO)", "(*first, A.ASSESS_REDO)", "left its trace"),
    (
        "[event], A.BACK_OUT, Answer.REENTER",
        "[event], *[A.BACK_OUT] * (state.serving is Event.LOSS), Answer.REENTER",
        "different|disagree|wait",
    ),
    ("return state, (A.REPORT_LOAD_FAILURE,)", "return state, (A.FETCH,)", "lost without an event"),
    ("discard = *_uneven(state), A.DISCARD_BATCH", "discard = (A.DISCARD_BATCH,)", "lost without an event"),
    ("Ballot(must_reenter=1), *first", "Ballot(), *first", "outside the loop's call"),
    ("bool(tally.save or tally.copy or tally.stop)", "bool(tally.save)", "without saving"),
    ("undo, A.SAVE_FOR_RESTART,", "undo,", "without saving"),
    ("undo, A.SAVE_FOR_RESTART,", "A.SAVE_FOR_RESTART,", "not trained|counted different"),
    ("    if tally.stop:", "    if state.ballot.stop:", "wait for ever"),
    ("*[A.PASS_OVER_BATCH] * behind, ", "", "different positions"),
    ("*first, *undo, *_uneven(state)", "*first, *_uneven(state)", "disagree|counted different"),
    ("*[A.BLAME_ALL] * (not tally.faults)", "", "has no fault"),
    (
        "return state._replace(stage=Stage.DONE), (A.FINISH_PASS, Answer.GO_ON)",
        "return state, (A.FINISH_PASS, A.FORWARD)",
        "twice",
    ),
    ("if state.tally.closed == state.world_size:", "if state.tally.closed > state.world_size:", "circle"),
]


@pytest.mark.parametrize(("right", "wrong", "found"), BUGS, ids=range(len(BUGS)))
def test_a_planted_bug_is_found(right, wrong, found):
    source = inspect.getsource(machine)
    assert source.count(right) == 1
    mutant = types.ModuleType("mutant")
    exec(source.replace(right, wrong), vars(mutant))
    with pytest.raises(Violation, match=found):
        Model(mutant, DEMANDING).explore()
