"""The rewritten loop is still the user's: its lines, its Python, its other decorators and its compiled model."""

import copy
import functools
import linecache
import logging
import sys
import traceback
from typing import TYPE_CHECKING

import pytest
import torch

import safetrain
from safetrain.errors import UsageError
from tests import toy
from tests.helpers import SKIPPING, differences, events, needs_ddp_reset, on_ranks, toy_arguments
from tests.toy import compute_loss

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

GUARD = safetrain.guard(contiguous=False, **SKIPPING)
NAN = [{"kind": "nan_loss", "batch": 2}]


def arguments(exp_dir, rank=0, world_size=1, **flags):
    given = toy_arguments(rank, world_size, exp_dir, **flags)
    given["params"].cur_epoch = given["train_dl"].sampler.epoch = 1
    return [given[name] for name in ("params", "model", "optimizer", "train_dl")]


def simple(params, model, optimizer, train_dl):
    for batch in train_dl:
        params.batch_idx_train += 1
        compute_loss(params, model, batch, True)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
        if params.bug is None:
            raise KeyError("after the step")


@pytest.mark.skipif(sys.version_info < (3, 14), reason="an older Python evaluates annotations at once")
def test_an_annotation_may_name_a_class_that_only_a_type_checker_imports(tmp_path):
    def annotated(params, model, optimizer, train_dl: DataLoader):
        for batch in train_dl:
            params.batch_idx_train += 1
            compute_loss(params, model, batch, True)[0].backward()
            optimizer.step()
            optimizer.zero_grad()

    GUARD(annotated)(*arguments(tmp_path, faults=NAN))
    assert toy.fired(tmp_path) and [event["kind"] for event in events(tmp_path)] == ["skip"]


def test_a_traceback_shows_the_users_own_line(tmp_path):
    with pytest.raises(KeyError) as error:
        GUARD(simple)(*arguments(tmp_path, bug=None))
    frame = traceback.extract_tb(error.tb)[-1]
    assert (frame.name, frame.filename, frame.line) == ("simple", __file__, 'raise KeyError("after the step")')
    assert "__safetrain__" not in simple.__code__.co_varnames, "the function is as it was"


class Base:
    def weight(self):
        return 2.0


class Trainer(Base):
    def __init__(self, params, model, optimizer, train_dl):
        self.cfg, self.net, self.opt, self.loader = params, model, optimizer, train_dl
        self.exp_dir, self.global_step, self.__seen = params.exp_dir, 0, []

    def train_one_epoch(self, epoch):
        __total: float = 0.0
        for batch in self.loader:
            self.global_step += 1
            self.__seen.append(batch["ids"][0])
            loss: torch.Tensor = compute_loss(self.cfg, self.net, batch, True)[0] * super().weight()
            __total += loss.item()
            match batch:
                case {"ids": [first, *_]} if "-b6-" in first:
                    continue
            loss.backward()
            self.opt.step()
            self.opt.zero_grad()
        else:
            return __total, self.__seen, self.global_step
        raise AssertionError("the loop has no `break`")


def test_super_mangled_names_annotations_else_and_roles_under_other_names(tmp_path):
    plain = Trainer(*arguments(tmp_path / "plain", drop=[[1, 2]])).train_one_epoch(1)
    assert GUARD(Trainer.train_one_epoch)(Trainer(*arguments(tmp_path, faults=NAN)), 1) == plain
    assert [culprit["id"] for event in events(tmp_path) for culprit in event["culprits"]] == [toy.cut_id(0, 1, 2)]


def test_a_closure_under_another_decorator_is_guarded(tmp_path):
    def train(wrap, exp_dir, **flags):
        frames, calls = 0, []

        def counted(function):
            return functools.wraps(function)(lambda *args: (calls.append(None), function(*args))[1])

        @wrap
        @counted
        def loop(cfg, net, opt, data):
            nonlocal frames
            for batch in data:
                frames += batch["inputs"].shape[1]
                compute_loss(cfg, net, batch, True)[0].backward()

        loop(*arguments(exp_dir, **flags))
        return frames, len(calls)

    assert train(GUARD, tmp_path, faults=NAN) == train(lambda loop: loop, tmp_path / "plain", drop=[[1, 2]])
    assert toy.fired(tmp_path)


def misleading(params, model, opt, train_dl, val_dl, iter_limit=100, optim_every=2):
    for batch in train_dl:
        compute_loss(params, model, batch, True)[0].backward()


def test_the_start_up_line_names_the_roles_that_the_types_show(tmp_path, caplog):
    given = arguments(tmp_path)
    with caplog.at_level(logging.INFO):
        GUARD(misleading)(*given, torch.utils.data.DataLoader([]), 100, 2)
    line = misleading.__code__.co_firstlineno + 1
    found = f"found optimizer: opt; training data: train_dl; validation data: val_dl; step loop: line {line}; loss"
    assert f"{found} function: compute_loss\n" in caplog.text and "not on" not in caplog.text


def test_a_file_that_was_edited_after_it_was_loaded_is_refused(tmp_path):
    path = tmp_path / "train.py"
    path.write_text(
        "def loop(params, model, optimizer, train_dl):\n    for batch in train_dl:\n        batch.backward(2)\n"
    )
    namespace = {}
    exec(compile(path.read_text().replace("(2)", "(1)"), str(path), "exec"), namespace)
    linecache.clearcache()
    with pytest.raises(UsageError, match="has changed there since it was loaded"):
        GUARD(namespace["loop"])(*arguments(tmp_path))


def direct(params, model, optimizer, train_dl):
    """It calls the model itself, and copies it on the way."""
    for batch in train_dl:
        params.batch_idx_train += 1
        model(batch["inputs"], batch["ids"], params).square().mean().backward()
        optimizer.step()
        if params.batch_idx_train == 2:
            teacher = copy.deepcopy(model).eval()
        elif params.batch_idx_train > 2:
            params.taught = float(teacher(batch["inputs"], batch["ids"], params).sum().detach())


def test_a_copy_of_the_model_runs_its_own_weights(tmp_path):
    plain = arguments(tmp_path / "plain")
    direct(*plain)
    GUARD(direct)(*(guarded := arguments(tmp_path)))
    assert guarded[0].taught == plain[0].taught


class Small(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 2)

    def forward(self, x):
        return self.last(self.norm(self.first(x[:, :6]).flatten(0, 1)) @ torch.eye(8))


def small_loss(params, model, batch, is_training):
    output = model(batch["inputs"][:, :6].contiguous())
    output = toy.Tap.apply(output, lambda gradient: toy.struck(params, batch["ids"], "backward") or gradient)
    return output.square().mean()


def compiled_loop(params, model, optimizer, train_dl):
    for batch in train_dl:
        params.batch_idx_train += 1
        small_loss(params, model, batch, True).backward()
        optimizer.step()
        optimizer.zero_grad()


def compiled_ddp(rank, world_size, folder):
    def train(loop, name, **flags):
        params, _, _, loader = arguments(folder / name, rank, 1, **flags)
        module = Small()
        model = torch.compile(torch.nn.parallel.DistributedDataParallel(module), backend="aot_eager")
        loop(params, model, torch.optim.SGD(module.parameters(), 0.1), loader)
        return module.state_dict()

    faults = [{"kind": "backward:oom", "rank": 1, "batch": 3}, {"kind": "load:error", "rank": 0, "batch": 5}]
    plain = train(compiled_loop, "plain", drop=[[1, 3], [1, 5]])
    return differences(plain, train(GUARD(compiled_loop), "guarded", faults=faults))


@pytest.mark.slow
@needs_ddp_reset
def test_a_compiled_ddp_model_skips_an_error_in_backward(tmp_path):
    assert on_ranks(2, compiled_ddp, tmp_path) == [[], []]
    assert [event["kind"] for event in events(tmp_path / "guarded")] == ["skip", "skip"]


def two_models(params, model, optimizer, train_dl, head):
    for batch in train_dl:
        params.batch_idx_train += 1
        loss, _ = compute_loss(params, model, batch, True)
        (loss + head(batch["inputs"]).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()


def with_a_second_ddp(rank, world_size, folder):
    def train(loop, name, **flags):
        params, model, optimizer, loader = arguments(folder / name, rank, world_size, **flags)
        head = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
        optimizer.add_param_group({"params": list(head.parameters())})
        loop(params, model, optimizer, loader, head)
        return model.state_dict(), head.state_dict()

    kinds = {1: "load:error", 3: "model:oom", 5: "nan_loss"}
    faults = [{"kind": kind, "rank": 1, "batch": batch} for batch, kind in kinds.items()]
    plain = train(two_models, "plain", drop=[[1, batch] for batch in kinds])
    return differences(plain, train(GUARD(two_models), "guarded", faults=faults))


def test_a_second_ddp_model_makes_the_ranks_vote_before_it(tmp_path):
    assert on_ranks(2, with_a_second_ddp, tmp_path) == [[], []]
    assert [event["kind"] for event in events(tmp_path / "guarded")] == ["skip"] * 3
