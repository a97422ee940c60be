"""The guard's cost on icefall's default zipformer, through its own train_one_epoch. Needs k2 and ICEFALL_ROOT.

python -m benchmarks.step [--ranks 2] [--rounds 5]

Each round runs the same batches with the same seeds in every mode, in an order that rotates. The learning rate is
zero, so that the weights, and with them the zipformer's data-dependent branches, are the same in every mode.
"""

import argparse
import copy
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from lhotse.utils import fix_random_seed
from torch.nn.parallel import DistributedDataParallel

import safetrain
from benchmarks.common import default_zipformer
from benchmarks.figures import spread
from safetrain.adapt.decorator import Guard
from safetrain.backend import internals
from safetrain.records.heartbeat import Heartbeat
from safetrain.run.launched import Launch
from safetrain.run.session import Session
from tests import helpers, toy
from tests.icefall import kit


class Bench:
    def __init__(self, loop, rank, ranks, folder):
        self.loop, self.namespace = loop, loop.namespace
        self.model = DistributedDataParallel(loop.model, find_unused_parameters=True) if ranks > 1 else loop.model
        loop.params.update(exp_dir=folder, world_size=ranks, batch_idx_train=5000)
        self.arguments = {**loop.arguments, "model": self.model, "world_size": ranks, "rank": rank}
        self.batches = [batch for batch in loop.arguments["train_dl"] if batch["inputs"].numel() >= 20 * 100 * 80]
        self.batches = self.batches[rank::ranks]
        self.namespace["compute_validation_loss"] = lambda **_: self.namespace["MetricsTracker"]()
        self.guarded = safetrain.guard(**helpers.SKIPPING)(loop.function)
        self.stamps = toy.Record()  # which a skip does not take back
        loop.arguments["optimizer"].register_step_post_hook(lambda *_: self.stamps.append(time.perf_counter()))
        Guard.of(self.guarded).host = Launch(rank=rank, heartbeat=Heartbeat(folder / f"heartbeat-{rank}"))

    def epoch(self, function, batches, seed=0, **replaced):
        """Seconds for each step. Resume points, which the clock decides, are measured apart."""
        fix_random_seed(seed)
        self.loop.params.update(batch_idx_train=5000)
        for module in self.loop.module.modules():
            if hasattr(module, "max_prob"):
                module.prob = module.max_prob

        def timed():
            self.stamps[:] = [time.perf_counter()]
            yield from batches

        with mock.patch("safetrain.run.point_saver.PointSaver.save"):
            function(**{**self.arguments, "train_dl": timed(), **replaced})
        return [after - before for before, after in itertools.pairwise(self.stamps)]

    def with_inf_check(self, **arguments):
        self.namespace["register_inf_check_hooks"](self.model)
        self.loop.function(**arguments)
        for module in self.model.modules():
            module._forward_hooks.clear(), module._backward_hooks.clear()
        for parameter in self.model.parameters():
            parameter._backward_hooks.clear()

    def whole_steps(self, rounds):
        modes = {"plain": self.loop.function, "guarded": self.guarded, "--inf-check": self.with_inf_check}
        self.epoch(self.guarded, self.batches[:1])
        times = {name: [] for name in modes}
        for number in range(rounds):
            for name in [*modes, *modes][number % 3 :][:3]:
                times[name] += self.epoch(modes[name], [self.batches[number % len(self.batches)]], number)
        self.step = statistics.median(times["plain"])
        yield f"plain step: {spread(times['plain'], ' s')}"
        for name in ("guarded", "--inf-check"):
            ratios = [each / plain - 1 for each, plain in zip(times[name], times["plain"], strict=True)]
            yield f"{name} against plain: {spread(ratios, '%', 100, '+')}"

    def own_share(self):
        """The real model and loop, with a loss and an optimizer that do no work. What is left is the guard."""
        weight = next(self.loop.module.parameters())

        def idle_loss(**_):
            info = self.namespace["MetricsTracker"]()
            info.update(loss=1.0, frames=1)
            return weight.flatten()[0] * 0, info

        optimizer = torch.optim.SGD([weight], 0)
        optimizer.register_step_post_hook(lambda *_: self.stamps.append(time.perf_counter()))
        costs = []
        with mock.patch.dict(self.namespace, compute_loss=idle_loss):
            for _ in range(5):
                runs = [
                    self.epoch(each, self.batches[:1] * 190, optimizer=optimizer)
                    for each in (self.guarded, self.loop.function)
                ]
                costs.append(statistics.mean(runs[0][1:]) - statistics.mean(runs[1][1:]))
        gradients, checks = [torch.randn_like(each) for each in self.loop.parameters], []
        for _ in range(9):
            began = time.perf_counter()
            internals.total_norm(gradients)
            checks.append(time.perf_counter() - began)
        registry, snapshots = Session.guarding(self.model).registry, []
        for _ in range(50):
            began = time.perf_counter()
            registry.missed(taken := registry.take(), ())
            registry.release(taken)
            snapshots.append(time.perf_counter() - began)
        yield f"keeping the state: {spread(snapshots, ' ms', 1e3)}, {statistics.median(snapshots) / self.step:.2%}"
        yield f"votes and Python-side work: {spread(costs, ' ms', 1e3)}"
        yield f"gradient check: {spread(checks, ' ms', 1e3)}"
        yield f"both, of the plain step: {(statistics.median(costs) + statistics.median(checks)) / self.step:.2%}"

    def memory(self):
        peaks = []
        optimizer = self.arguments["optimizer"]
        start, state = copy.deepcopy(optimizer.state_dict()), optimizer.state.values()
        resident = [*self.loop.parameters, *(each for part in state for each in part.values() if torch.is_tensor(each))]
        for function in (self.loop.function, self.guarded):
            optimizer.load_state_dict(copy.deepcopy(start))  # ScaledAdam reads more on some of its steps
            with torch.profiler.profile(profile_memory=True) as profile:
                self.epoch(function, self.batches[:1])
            found = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
            levels = itertools.accumulate(each.nbytes() for each in sorted(found, key=lambda each: each.start_ns()))
            peaks.append(max(levels) + sum(each.nbytes for each in resident))
        yield f"peak tensor memory: {peaks[0] / 1e6:.0f} MB plain, {peaks[1] / peaks[0] - 1:+.2%} guarded"

    def skips(self):
        """A step that first meets a bad batch, against the same step alone. Saving the incident is left out."""
        good, real = self.batches[0], self.namespace["compute_loss"]
        first = next(self.loop.module.encoder_embed.parameters())

        def faulty(batch, **arguments):
            def fail(gradient):
                hook.remove()
                raise RuntimeError("CUDA out of memory")

            hook = first.register_hook(fail) if "oom" in batch else None
            return real(batch=batch, **arguments)

        infeasible = copy.deepcopy(good)
        infeasible["supervisions"]["text"][1] = "ONE " * (int(good["supervisions"]["num_frames"][1]) // 4 - 3)
        cases = {
            "a CTC-infeasible cut, with its blame": infeasible,
            "an OOM at the end of backward": {**good, "oom": 1},
        }
        with (
            mock.patch.dict(self.namespace, compute_loss=faulty),
            mock.patch("safetrain.run.incident_writer.IncidentWriter.save"),
        ):
            for name, bad in cases.items():
                pairs = [[self.epoch(self.guarded, each)[0] for each in ([bad, good], [good])] for _ in range(2)]
                yield f"skipping {name}: {spread([both / alone - 1 for both, alone in pairs])} of a step"


def measure(rank, ranks, folder, rounds):
    with default_zipformer(folder, rank) as loop:
        bench = Bench(loop, rank, ranks, folder)
        size = sum(each.numel() for each in loop.parameters)
        lines = [f"{ranks} rank(s), {size / 1e6:.1f}M parameters, batches of at least 20 s"]
        lines += [*bench.whole_steps(rounds), *bench.own_share()]
        return lines + ([*bench.memory(), *bench.skips()] if ranks == 1 else [])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    helpers.DEADLINE = 3600
    with tempfile.TemporaryDirectory() as folder:
        kit.librispeech_like(Path(folder), 150)
        print(*helpers.on_ranks(args.ranks, measure, Path(folder), args.rounds)[0], sep="\n")
