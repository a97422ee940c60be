"""The loop's own totals and counts equal those of a plain run that never had the bad batch, and was never stopped."""

import pytest

import safetrain
from safetrain.errors import Preempted
from tests import toy
from tests.checkpoint.test_resume import as_worker
from tests.helpers import SKIPPING, events, load, toy_arguments
from tests.toy import compute_loss

GUARD = safetrain.guard(contiguous=False, **SKIPPING)


def decaying(params, model, optimizer, train_dl, after_step):
    tot_loss = {"loss": 0.0, "frames": 0.0}
    for batch_idx, batch in enumerate(train_dl):  # noqa: B007
        params.batch_idx_train += 1
        loss, loss_info = compute_loss(params=params, model=model, batch=batch, is_training=True)
        tot_loss = {key: value * 0.9 + loss_info[key] for key, value in tot_loss.items()}
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()
    params.train_loss = tot_loss["loss"] / tot_loss["frames"], batch_idx


def floats(params, model, optimizer, train_dl, after_step):
    """It also counts its batches itself."""
    tot_loss, tot_frames, batch_idx, batches = 0.0, 0, 0, iter(train_dl)
    while True:
        batch_idx += 1
        if (batch := next(batches, None)) is None:
            break
        params.batch_idx_train += 1
        loss, info = compute_loss(params=params, model=model, batch=batch, is_training=True)
        value = loss.item()
        tot_loss += value * batch_idx
        tot_frames = tot_frames + info["frames"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()
    params.train_loss = tot_loss / tot_frames, batch_idx


def in_a_branch(params, model, optimizer, train_dl, after_step):
    total = toy.Tracker()
    for batch in train_dl:
        params.batch_idx_train += 1
        loss, info = compute_loss(params=params, model=model, batch=batch, is_training=True)
        if params.batch_idx_train:
            total.plus(info)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()
    params.train_loss = dict(total)


def train(loop, exp_dir, after_step=lambda params: None, **flags):
    given = toy_arguments(0, 1, exp_dir, **flags)
    params = given["params"]
    params.cur_epoch = 1
    given["train_dl"].sampler.set_epoch(1)
    loop(params, given["model"], given["optimizer"], given["train_dl"], lambda: after_step(params))
    return params.train_loss


LOOPS = [decaying, floats, in_a_branch]


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
def test_the_totals_are_right_after_a_skip(tmp_path, loop):
    cases = [("nan_backward", [0]), ("backward:oom", [3]), ("nan_backward", [3, 4]), ("backward:oom", [7])]
    for number, (kind, batches) in enumerate([*cases, ("nan_loss", [7]), ("model:oom", [2])]):
        faults = [{"kind": kind, "batch": batch} for batch in batches]
        plain = train(loop, tmp_path / "plain", drop=[[1, batch] for batch in batches])
        assert train(GUARD(loop), tmp_path / str(number), faults=faults) == plain, (kind, batches)
        assert len(events(tmp_path / str(number), "skip")) == len(batches)


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("last_is_bad", [False, True])
def test_the_totals_are_right_after_resumes(tmp_path, loop, last_is_bad):
    faults = [{"kind": "nan_loss", "batch": 7}] * last_is_bad
    for stop in (3, 7):
        with as_worker(0) as wrap, pytest.raises(Preempted):

            def after_step(params, stop=stop, launch=wrap.launch):
                launch.stop_requested = params.batch_idx_train == stop

            train(wrap(loop), tmp_path, after_step, faults=faults)
    with as_worker(0) as wrap:
        resumed = train(wrap(loop), tmp_path, faults=faults)
    assert resumed == train(loop, tmp_path / "plain", drop=[[1, 7]] * last_is_bad)
    assert bool(toy.fired(tmp_path)) == last_is_bad


@pytest.mark.slow
def test_after_a_rollback_they_hold_only_the_steps_that_stand(tmp_path):
    guard = safetrain.guard(checkpoint={"every_steps": 2})(toy.train_one_epoch)
    given = toy_arguments(0, 1, tmp_path, batches=30, faults=[{"kind": "poison", "batch": 25, "once": 1}])
    toy.epochs(given, guard)
    assert events(tmp_path, "rollback")
    totals = load(max(tmp_path.glob("safetrain/checkpoints/epoch-1-step-*"), key=lambda p: p.stat().st_mtime))
    meta = totals["safetrain"]
    standing = {step[1]: step[2] for step in given["trace"] if step != "except"}
    numbers = [int(standing[index].split("-")[2][1:]) for index in range(meta["index"])]
    assert meta["ranks"][0]["changed"]["variables", "total", "first"][1] == sum(numbers) > sum(range(meta["index"]))
