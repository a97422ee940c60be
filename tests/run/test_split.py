"""`guard.on_oom: split`. The model has no batch statistics and no dropout, so a split run equals the plain one."""

import types
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import safetrain
from safetrain.backend.internals import TORCH
from safetrain.policy.splits import Division
from tests import toy
from tests.helpers import SKIPPING, differences, events, needs_cpu_scaler, on_ranks, printed_commands, train_toy

pytestmark = pytest.mark.skipif(TORCH < (2, 2), reason="torch 2.1 cannot reset DDP")

SPLIT = {"on_oom": "split", "contiguous": False}
BATCHES, ROWS = 6, 8


def batch_of(rank, number, params):
    generator = torch.Generator().manual_seed(100 * rank + number)
    lengths = torch.randint(4, 20, (ROWS,), generator=generator).sort(descending=True)[0]
    if [rank, number] in params.huge:
        lengths[0] = 300
    inputs = torch.randn(ROWS, int(lengths[0]), 4, generator=generator, dtype=torch.float64)
    cuts = [SimpleNamespace(id=f"r{rank}-b{number}-u{row}") for row in range(ROWS)]
    texts = [" ".join("a" * int(words)) for words in torch.randint(1, 9, (ROWS,), generator=generator)]
    first = int(params.without_huge and [rank, number] in params.huge)
    supervisions = {"num_frames": lengths[first:], "cut": cuts[first:], "text": texts[first:]}
    return {"inputs": inputs[first:, : lengths[first]].to(params.dtype), "supervisions": supervisions}


def run_out(params, batch, place):
    """A cap on the padded frames, for some of one rank's batches."""
    name, frames = batch["supervisions"]["cut"][0].id.rpartition("-")[0], batch["inputs"][..., 0].numel()
    if params.place == place and frames > params.caps.get(name, frames):
        params.fired.append(name)
        raise RuntimeError(toy.OOM)


class Model(nn.Module):
    def __init__(self, rare):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
        self.rare, self.never = (nn.Linear(4, 4), nn.Linear(4, 4)) if rare else (None, None)
        self.register_buffer("offset", torch.ones(4))  # which DDP broadcasts

    def train(self, mode=True):
        raise AssertionError("the loop never calls this, and LoRA's changes the weights")

    def forward(self, batch, params):
        x = batch["inputs"].to(self.offset.device) + self.offset
        for number, layer in enumerate(self.layers):
            x = torch.tanh(layer(x))
            if number == 1:
                run_out(params, batch, "model")
                x = toy.Tap.apply(x, lambda gradient: run_out(params, batch, "backward") or gradient)
        chosen = [cut.id.endswith("b2-u0") for cut in batch["supervisions"]["cut"]]
        if self.rare is not None and any(chosen):  # only the first part of one batch uses it
            x = x + self.rare(x) * x.new_tensor(chosen)[:, None, None]
        return x


def compute_loss(params, model, batch, is_training):
    lengths, texts = batch["supervisions"]["num_frames"], batch["supervisions"]["text"]
    assert batch["inputs"].shape[1] == lengths.max()
    output = model(batch, params)
    run_out(params, batch, "loss")
    real = torch.arange(output.shape[1]) < lengths[:, None]
    each = (output.to(torch.promote_types(output.dtype, torch.float32)).square().sum(-1) * real).sum(1)
    frames, tokens = int(lengths.sum()), sum(len(text.split()) for text in texts)
    total = each.sum()
    loss = {
        "sum": total,
        "cuts": each.mean(),
        "frames": total / frames,
        "tokens": total / tokens,
        "mixed": total + 9 * each.mean(),
        "odd": (each * lengths**3).sum() / (lengths**3).sum(),
    }[params.reduction]
    info = toy.Tracker()
    info.update(frames=frames, loss=total.item(), cuts=len(texts), weight=0.5)
    return loss, info


def train_one_epoch(params, model, optimizer, train_dl, scaler, sp, seen):
    total = toy.Tracker()
    for batch_idx, batch in enumerate(train_dl):
        params.batch_idx_train += 1
        with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
            loss, info = compute_loss(params=params, model=model, batch=batch, is_training=True)
        total.plus(info)
        if batch_idx % params.window == 0:
            optimizer.zero_grad()
        scaler.scale(loss / params.window).backward()
        if (batch_idx + 1) % params.window == 0:
            scaler.step(optimizer)
            scaler.update()
        seen.append(dict(info))
    params.totals = dict(total)


def editing(params, model, optimizer, train_dl, scaler, sp, seen):
    """It changes its batch, which the next attempt must get as it was loaded."""
    for batch in train_dl:
        params.batch_idx_train += 1
        batch["inputs"] = batch["inputs"] * 2
        loss, info = compute_loss(params=params, model=model, batch=batch, is_training=True)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(dict(info))


def train(rank, world_size, exp_dir, guard, loop=train_one_epoch, unused=False, fp16=False, batches=BATCHES, **changes):
    params = toy.Params(
        exp_dir=exp_dir, batch_idx_train=0, cur_epoch=1, max_duration=100, fired=toy.Record(), totals={}
    )
    params.update({"caps": {}, "place": "model", "reduction": "sum", "window": 1, "huge": [], "without_huge": False})
    params.update(changes, dtype=torch.float32 if fp16 else torch.float64)
    torch.manual_seed(0)
    module, reductions = Model(unused).to(params.dtype), Counter()
    model = DDP(module, find_unused_parameters=unused, bucket_cap_mb=0.0001) if world_size > 1 else module
    optimizer = torch.optim.SGD(module.parameters(), 1e-4, momentum=0.9, weight_decay=1)
    optimizer.register_step_post_hook(lambda *_: reductions.update(["step"]))
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0) if fp16 else torch.cuda.amp.GradScaler(enabled=False)
    sp = SimpleNamespace(encode=lambda texts, out_type: [text.split() for text in texts])
    loop, seen = loop if guard is None else safetrain.guard(**guard)(loop), []
    before = {name: value.clone() for name, value in module.state_dict().items()}
    loop(params, model, optimizer, [batch_of(rank, number, params) for number in range(batches)], scaler, sp, seen)
    moved = {name: value - before[name] for name, value in module.state_dict().items()}
    return SimpleNamespace(moved=moved, seen=seen, totals=params.totals, fired=params.fired, steps=reductions["step"])


def compare(rank, world_size, folder, cases):
    results = []
    for number, case in enumerate(cases):
        plain = train(rank, world_size, None, None, **{**case, "caps": {}, "without_huge": True})
        results.append((plain, train(rank, world_size, folder / str(number), SPLIT, **case)))
    return results


def check(folder, world_size, cases):
    by_rank = on_ranks(world_size, compare, folder, cases) if world_size > 1 else [compare(0, 1, folder, cases)]
    for number, case in enumerate(cases):
        tolerance = {"rtol": 2e-2, "atol": 1e-4} if case.get("fp16") else {"rtol": 1e-9, "atol": 1e-13}
        for plain, split in (results[number] for results in by_rank):
            for name in ("moved", "seen", "totals", "steps"):
                torch.testing.assert_close(
                    getattr(split, name), getattr(plain, name), **tolerance, msg=f"{name} {case}"
                )
            assert not differences(split.moved, by_rank[0][number][1].moved)
        assert {name for results in by_rank for name in results[number][1].fired} == case["caps"].keys()
        steps = sorted({int(name.partition("-b")[2]) + 1 for name in case["caps"]})
        assert [(event["kind"], event["step"]) for event in events(folder / str(number))] == [
            ("split", step) for step in steps
        ], case
    return by_rank


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 3])
def test_a_split_step_equals_the_whole_batchs(tmp_path, world_size):
    last = world_size - 1
    # The first step, the one in which DDP rebuilds its buckets, two ranks at once, many parts, and the last step.
    caps = {"r0-b0": 90, f"r{last}-b1": 90, "r0-b2": 70, f"r{last}-b2": 45, f"r{last}-b5": 19}
    cases = [
        {"caps": caps, "place": place, "unused": unused, "window": window}
        for place in ("model", "loss", "backward")
        for unused, window in ((False, 1), (True, 1), (False, 3), (True, 2))
    ]
    cases += [{"caps": caps, "place": place, "loop": editing} for place in ("loss", "backward")]
    check(tmp_path, world_size, cases)
    first, _, both, finest = events(tmp_path / "0")
    assert (first["cause"], first["phase"], first["rank"], first["parts"], first["cut_ids"]) == (
        "oom",
        "forward",
        0,
        2,
        [],
    )
    assert (
        both["ranks"] == sorted({0, last}) and finest["parts"] > 4 and not (tmp_path / "0/safetrain/incidents").exists()
    )


@pytest.mark.slow
def test_losses_that_are_means_can_be_split(tmp_path):
    caps = {"r1-b1": 70, "r0-b3": 45}
    kinds = [(reduction, place) for reduction in ("cuts", "frames", "tokens") for place in ("model", "backward")]
    check(tmp_path, 2, [{"caps": caps, "reduction": reduction, "place": place} for reduction, place in kinds])


@pytest.mark.slow
@needs_cpu_scaler
def test_a_step_under_a_scaler_can_be_split(tmp_path):
    cases = [{"place": "model", "reduction": "frames"}, {"place": "backward", "window": 2}]
    check(tmp_path, 2, [{"caps": {"r1-b0": 70, "r0-b3": 45}, "fp16": True, **case} for case in cases])


@pytest.mark.slow
def test_a_cut_that_does_not_fit_alone_is_named_and_left_out(tmp_path):
    cases = [{"place": "model"}, {"place": "backward", "reduction": "frames"}]
    check(tmp_path, 2, [{"caps": {"r1-b2": 200}, "huge": [[1, 2]], **case} for case in cases])
    for number in "01":
        (split,) = events(tmp_path / number)
        assert split["cut_ids"] == ["r1-b2-u0"] and split["size"]["frames"] == 2400
        assert split["culprits"][0]["reason"] == "does not fit in memory by itself (300 frames)"


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"reduction": "mixed"}, "neither a sum nor a mean"),
        ({"reduction": "odd"}, "a mean over something other than"),
        ({"caps": {"r0-b2": 0}}, "a part of it fails too"),
        ({"caps": {"r0-b2": 9}, "place": "backward"}, "too many of its cuts do not fit"),
    ],
)
def test_what_cannot_be_split_is_skipped_with_the_reason(tmp_path, case, reason):
    assert train(0, 1, tmp_path, SPLIT, **{"caps": {"r0-b2": 70}, **case}).steps == BATCHES - 1
    (skip,) = events(tmp_path)
    assert (skip["kind"], skip["cause"], skip["culprits"]) == ("skip", "oom", []) and reason in skip["message"]


def test_a_loop_that_makes_an_argument_from_the_whole_batch_is_not_split(tmp_path):
    def loop(params, model, optimizer, train_dl, scaler, sp, seen):
        for batch in train_dl:
            compute_loss(params, model, batch, batch["inputs"].sum())[0].backward()

    def takes_a_number(params, model, batch, number, real=compute_loss):
        return real(params, model, batch, True)

    loop = types.FunctionType(loop.__code__, {"compute_loss": takes_a_number})
    train(0, 1, tmp_path, SPLIT, loop, caps={"r0-b2": 70})
    assert "made from the whole batch" in events(tmp_path, "skip")[0]["message"]


def test_a_skip_for_memory_names_the_setting(tmp_path, caplog):
    assert train(0, 1, tmp_path, SKIPPING, caps={"r0-b2": 70}).steps == BATCHES - 1
    assert [event["kind"] for event in events(tmp_path)] == ["skip"] and "guard.on_oom: split" in caplog.text


def test_frequent_splits_bring_advice_once_and_spend_no_budget(tmp_path, caplog):
    caps = {f"r0-b{number}": 70 for number in range(14)}
    assert train(0, 1, tmp_path, {**SPLIT, "max_skips_per_200": 1}, caps=caps, batches=14).steps == 14
    splits = events(tmp_path, "split")
    (advice,) = (event for event in splits if "max_duration" in event)
    assert len(splits) == 14 and advice["step"] == 5 and f"--max-duration {advice['max_duration']} " in caplog.text
    assert 20 < advice["max_duration"] <= 100 * 70 / max(event["size"]["frames"] for event in splits[:5])
    assert [words[:2] for words in printed_commands(caplog.text)] == [["doctor", "--memory"]]


def with_a_moody_model(rank, world_size, folder):
    """The toy model has dropout, BatchNorm and state of its own. Its faults follow a batch's second cut."""
    faults = [
        {"kind": "backward:oom", "rank": 1, "batch": 1, "once": 1},
        {"kind": "model:oom", "rank": 0, "batch": 4, "once": 1},
        {"kind": "nan_backward", "rank": 1, "batch": 4},
        {"kind": "after:oom", "rank": 0, "batch": 6, "once": 1},
        {"kind": "nan_loss", "rank": 1, "batch": 6},
    ]
    return train_toy(rank, world_size, folder, {**SPLIT, "on_bad_batch": "salvage"}, faults=faults, find_unused=1)


def test_ranks_stay_equal_when_one_splits_and_another_has_a_fault(tmp_path):
    first, second = on_ranks(2, with_a_moody_model, tmp_path)
    assert not differences(first.state["optimizer"], second.state["optimizer"]) and first.state["step"] == 8
    assert [(event["kind"], event["step"], event["rank"]) for event in events(tmp_path)] == [
        ("split", 2, 1),
        ("salvage", 5, 1),
        ("split", 5, 0),
        ("salvage", 7, 1),
        ("split", 7, 0),
    ]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), st.integers(1, 400))
def test_a_division_keeps_every_row_that_fits(lengths, cap):
    division, attempts = Division.whole(lengths), 0
    while failed := next((part for part in division.parts if division.frames(part) > cap), None):
        division, attempts = division.after_failure_of(failed), attempts + 1
    assert sorted(sum(division.parts, division.left_out)) == list(range(len(lengths)))
    assert sorted(division.left_out) == [row for row, length in enumerate(lengths) if length > cap]
    assert attempts <= 8 + 2 * len(division.left_out)
