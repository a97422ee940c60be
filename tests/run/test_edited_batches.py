"""A skip and a salvage are exact, whatever the loop does with its batch."""

import random

import pytest

import safetrain
from tests import toy
from tests.helpers import SKIPPING, differences, events, on_ranks, toy_arguments


def compute_loss(params, model, batch, is_training, texts=None, weight=1):
    loss, info = toy.compute_loss(params, model, batch, is_training)
    return loss * weight * (1 + sum(map(ord, "".join(texts or ()))) % 7), info


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def replaces_an_entry(params, model, optimizer, train_dl):
    for _, batch in enumerate(train_dl):
        batch["inputs"] = batch["inputs"] * 2
        compute_loss(params, model, batch, True)[0].backward()
        update(optimizer)


def double(batch):
    batch["inputs"].mul_(2)


def edits_in_a_helper(params, model, optimizer, train_dl):
    for _, batch in enumerate(train_dl):
        double(batch)
        compute_loss(params, model, batch, True)[0].backward()
        update(optimizer)


def edits_some_batches(params, model, optimizer, train_dl):
    for _, batch in enumerate(train_dl):
        if batch["inputs"].shape[1] == 7:  # the one after the bad batch
            batch["inputs"] = batch["inputs"][:, :5]
        compute_loss(params, model, batch, True)[0].backward()
        update(optimizer)


def makes_texts(params, model, optimizer, train_dl):
    for _, batch in enumerate(train_dl):
        texts = [text.upper() for text in batch["supervisions"]["text"]]
        compute_loss(params, model, batch, True, texts=texts)[0].backward()
        update(optimizer)


def passes_texts(params, model, optimizer, train_dl):
    for _, batch in enumerate(train_dl):
        compute_loss(params, model, batch, True, batch["supervisions"]["text"])[0].backward()
        update(optimizer)


def makes_a_number(params, model, optimizer, train_dl):
    for _, batch in enumerate(train_dl):
        compute_loss(params, model, batch, True, weight=batch["inputs"].shape[1])[0].backward()
        update(optimizer)


def scales_the_loss(params, model, optimizer, train_dl):
    for _, batch in enumerate(train_dl):
        frames = batch["inputs"].shape[1]
        loss, _ = compute_loss(params, model, batch, True)
        loss = loss / frames
        loss.backward()
        update(optimizer)


def draws_a_number(params, model, optimizer, train_dl):
    for _, batch in enumerate(train_dl):
        compute_loss(params, model, batch, True, weight=random.random())[0].backward()
        update(optimizer)


def only_logs(params, model, optimizer, train_dl):
    for number, batch in enumerate(train_dl):
        size = len(batch["supervisions"]["text"])
        compute_loss(params, model, batch, True, weight=1 + number / 10)[0].backward()
        update(optimizer)
        print(size)


LOOPS = [replaces_an_entry, edits_in_a_helper, edits_some_batches, makes_texts, passes_texts, makes_a_number]
LOOPS += [scales_the_loss, draws_a_number, only_logs]


def train(loop, rank, world_size, exp_dir, **flags):
    given = toy_arguments(rank, world_size, exp_dir, **flags)
    given["params"].cur_epoch = given["train_dl"].sampler.epoch = 1
    loop(*(given[key] for key in ("params", "model", "optimizer", "train_dl")))
    return dict(given["model"].state_dict())


def each_loop(rank, world_size, folder):
    wrong = []
    for loop in LOOPS:
        plain = train(loop, rank, world_size, folder / "plain", drop=[[1, 3]])
        for kind in ("nan_loss", "backward:oom"):
            exp_dir, faults = folder / f"{loop.__name__}-{kind}", [{"kind": kind, "rank": 1, "batch": 3}]
            if differences(
                plain,
                train(safetrain.guard(contiguous=False, **SKIPPING)(loop), rank, world_size, exp_dir, faults=faults),
            ):
                wrong.append(exp_dir.name)
            assert rank or [event["kind"] for event in events(exp_dir)] == ["skip"]
    return wrong


@pytest.mark.slow
def test_a_skip_equals_the_run_without_the_batch(tmp_path):
    assert on_ranks(2, each_loop, tmp_path) == [[], []]


def salvaged(rank, world_size, folder):
    """The magnitude of each batch that reached the model in a step that was trained."""
    found = {}
    for loop in (replaces_an_entry, edits_in_a_helper):
        given = toy_arguments(
            rank, world_size, folder / loop.__name__, faults=[{"kind": "nan_loss", "rank": 1, "batch": 3}]
        )
        given["params"].cur_epoch = given["train_dl"].sampler.epoch = 1
        sizes = found[loop.__name__] = toy.Record()
        given["model"].module.first.register_forward_pre_hook(lambda _, x, sizes=sizes: sizes.append(float(x[0].std())))
        safetrain.guard(on_bad_batch="salvage")(loop)(
            *(given[key] for key in ("params", "model", "optimizer", "train_dl"))
        )
    return found


def test_a_salvaged_batch_is_not_edited_twice(tmp_path):
    for found in on_ranks(2, salvaged, tmp_path):
        assert all(1.3 < size < 2.8 for sizes in found.values() for size in sizes)
    # Rows whose tensor was changed in place cannot be had again, so that step is skipped.
    assert [[event["kind"] for event in events(tmp_path / name)] for name in found] == [["salvage"], ["skip"]]
