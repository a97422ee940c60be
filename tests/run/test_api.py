"""`safetrain.Run` gives a hand-written loop what the decorator gives an icefall script."""

import contextlib
import logging
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import safetrain
from safetrain.data import layouts
from safetrain.errors import UsageError
from tests import toy
from tests.helpers import cli, differences, events, load, needs_ddp_reset, on_ranks
from tests.oracle import kit
from tests.run import test_split

EXAMPLE = Path(__file__).parents[2] / "examples/own_loop.py"


class Plain:
    """What the same loop does with no safetrain."""

    epochs, batches, step = iter, enumerate, contextlib.nullcontext

    def forward(self, function, *args):
        return function(*args)


def compute_loss(model, batch):
    kit.strike("model", batch)
    output = kit.in_backward(batch, model(batch["inputs"]))
    return kit.spoil("nan_loss", batch, output.square().mean())


def train(rank, world_size, exp_dir, options=None, limit=None, **plan):
    kit.PLAN.begin(**plan)
    kit.seed(0)
    model = net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.1), torch.nn.Linear(4, 1))
    model = DistributedDataParallel(net, find_unused_parameters=True) if world_size > 1 else net
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader, other_loader, history = kit.loader(rank), kit.loader(rank, 1, 3), {"names": [], "means": []}
    run = Plain() if options is None else safetrain.Run(exp_dir, model=model, optimizer=optimizer, **options)
    for epoch in run.epochs(range(1, 4)):
        losses = []
        for each in (other_loader, loader):
            each.sampler.set_epoch(epoch)
            for batch_idx, batch in run.batches(each):
                with run.step():
                    history["names"].append(batch["name"])
                    loss = run.forward(compute_loss, model, batch)
                    losses.append(loss.item())
                    (loss * (1 + batch_idx) + 0.01 * net[0].weight.square().sum()).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    kit.after_update(batch, model)
                    if batch_idx == limit:
                        break
        scheduler.step()
        history["means"].append(sum(losses) / len(losses))
    return {"model": net.state_dict(), "history": history, "scheduler": scheduler.state_dict(), "draws": kit.draws()}


EXACT = {"contiguous": False}
EVERY_2 = {**EXACT, "checkpoint": {"every_steps": 2}}


def fault(place, batch, rank):
    return {"place": place, "batch": batch, "rank": rank, "is_oom": False}


def skips_kills_and_a_rollback(rank, world_size, folder):
    found, last = {}, world_size - 1
    for place in ("load", "nan_input", "model", "nan_loss", "backward", "nan_gradient"):
        batch = 0, 2, 9 if place == "backward" else 3
        guarded = train(rank, world_size, folder / place, EXACT, fault=fault(place, batch, last))
        assert kit.PLAN.fired or rank != last
        found[place] = differences(train(rank, world_size, None, drop=[batch]), guarded)
    for limit in (None, 5):
        exp_dir = folder / f"kills-{limit}"
        for batch in ((1, 1, 2), (0, 1, 4), (1, 2, 0), (0, 3, 0), (0, 3, 5)):
            with pytest.raises(kit.Killed):
                train(rank, world_size, exp_dir, EVERY_2, limit, kill_at=batch)
            torch.distributed.barrier() if world_size > 1 else None
        plain = train(rank, world_size, None, None, limit)
        for name in ("resumed", "finished"):
            found[name, limit] = differences(plain, train(rank, world_size, exp_dir, EVERY_2, limit))
    guarded = train(rank, world_size, folder / "rollback", EVERY_2, fault=fault("poison", (0, 2, 2), last))
    lost = [(0, 2, number) for number in range(10) if (0, 2, number) not in guarded["history"]["names"]]
    assert (0, 2, 2) in lost
    found["rollback"] = differences(train(rank, world_size, None, drop=lost), guarded)
    return {case: names for case, names in found.items() if names}


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 3])
@needs_ddp_reset
def test_skips_resumes_and_rollbacks_are_exact(tmp_path, world_size):
    assert on_ranks(world_size, skips_kills_and_a_rollback, tmp_path) == [{}] * world_size
    assert [event["kind"] for event in events(tmp_path / "backward")] == ["skip"]
    assert [event["kind"] for event in events(tmp_path / "rollback")] == ["rollback"]
    assert {event["kind"] for event in events(tmp_path / "kills-None")} == {"resume"}


def test_a_bad_cut_is_salvaged_and_a_large_batch_is_split(tmp_path):
    def moved(options, caps, spoilt=False):
        params = toy.Params(caps=caps, place="model", reduction="cuts", dtype=torch.float64, fired=toy.Record())
        params.update(huge=[], without_huge=False)
        batches = [test_split.batch_of(0, number, params) for number in range(3)]
        if spoilt:
            batches[2]["inputs"][5, 0, 0] = float("nan")
        else:
            batches[2] = layouts.select_rows(batches[2], [0, 1, 2, 3, 4, 6, 7])
        torch.manual_seed(0)
        model = test_split.Model(False).double()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        run = Plain() if options is None else safetrain.Run(tmp_path, model=model, optimizer=optimizer, **options)
        for _ in run.epochs([1]):
            for _, batch in run.batches(batches):
                with run.step():
                    loss, _ = run.forward(test_split.compute_loss, params, model, batch, True)
                    (loss + 0.1 * model.layers[0].weight.square().sum()).backward()
                    optimizer.step()
                    optimizer.zero_grad()
        return model.state_dict()

    guarded = moved({"on_bad_batch": "salvage", "on_oom": "split"}, {"r0-b1": 60}, spoilt=True)
    torch.testing.assert_close(guarded, moved(None, {}), rtol=1e-9, atol=1e-12)
    assert [(event["kind"], event["step"]) for event in events(tmp_path)] == [("split", 2), ("salvage", 3)]
    assert events(tmp_path)[1]["cut_ids"] == ["r0-b2-u5"]


def test_what_is_kept_left_out_and_out_of_reach(tmp_path, caplog):
    def one_process(epochs):
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        cache, steps = [], 0
        run = safetrain.Run(tmp_path, model=model, optimizer=optimizer)
        run.ignore(cache)
        run.keep(elsewhere=sys.modules[__name__].ELSEWHERE)
        for _ in run.epochs(range(epochs)):
            for _, batch in run.batches(kit.loader(0)):
                with run.step():
                    model(batch["inputs"]).sum().backward()
                    cache.append(None)
                    sys.modules[__name__].ELSEWHERE["steps"] += 1
                    steps += 1
        return len(cache), sys.modules[__name__].ELSEWHERE["steps"]

    kit.PLAN.begin()
    with caplog.at_level(logging.WARNING), pytest.MonkeyPatch.context() as patch:
        for epochs, expected in ((1, (10, 10)), (2, (10, 20))):
            patch.setattr(sys.modules[__name__], "ELSEWHERE", {"steps": 0}, raising=False)
            assert one_process(epochs) == expected
    assert "not exact: steps: it is a local variable that the loop assigns" in caplog.text


def test_calls_in_the_wrong_place_are_explained(tmp_path):
    model = torch.nn.Linear(1, 1)
    run = safetrain.Run(tmp_path, model=model, optimizer=torch.optim.SGD(model.parameters(), 1))
    for call, words in [
        (lambda: safetrain.Run(tmp_path, model=model, optimizer="adam"), "optimizer must have `step`"),
        (lambda: run.batches([]), "inside `for epoch in run.epochs"),
        (lambda: run.step().__enter__(), "inside `for batch_idx, batch in run.batches"),
        (lambda: run.forward(print), "under `with run.step"),
        (lambda: run.keep(best=1.0), "Put it in a dict"),
    ]:
        with pytest.raises(UsageError, match=words):
            call()


@pytest.mark.slow
@needs_ddp_reset
def test_the_example_under_python_torchrun_and_the_launcher(tmp_path):
    ways = {
        "python": {"program": [EXAMPLE]},
        "torchrun": {"program": ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]},
        "launcher": {"program": ["-m", "safetrain", "run"]},
    }
    for name, options in ways.items():
        (tmp_path / name).mkdir()
        words = [] if name == "python" else ["--nproc-per-node", 2, EXAMPLE]
        output = cli(*words, cwd=tmp_path / name, env={"GLOO_SOCKET_IFNAME": "lo"}, **options).output
        assert "protections on: loading, forward, backward, exact skip, exact resume, rollback" in output
        assert [event["kind"] for event in events(tmp_path / name / "exp")] == ["salvage"] * 3
    last = [max((tmp_path / name).glob("exp/safetrain/checkpoints/epoch-3-end-*")) for name in ways]
    assert not differences(*(dict(load(path)["model"]) for path in last[1:]))
    whole = load(last[0])["model"]
    last[0].unlink()
    shutil.rmtree(tmp_path / "python/exp/safetrain/incidents")
    output = cli(cwd=tmp_path / "python", program=[EXAMPLE]).output
    assert "resuming from" in output and "epoch 2 ends" not in output
    assert not differences(dict(whole), dict(load(last[0])["model"]))
