"""The experiments of a replay on one device. They run in a child process, and post what they know as they go."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from safetrain.adapt.loop import Loop
from safetrain.backend import classify, devices, errors
from safetrain.backend.ddp import Replica
from safetrain.checkpoint import icefall_files, loading
from safetrain.config import parse_settings
from safetrain.data import alignment, layouts
from safetrain.data.blame import Blame, TrialResult
from safetrain.data.loaders import check_inputs
from safetrain.data.parts import RowParts
from safetrain.diagnose import rebuild
from safetrain.diagnose.inspection import is_batch
from safetrain.diagnose.replay.tracing import Tracer
from safetrain.diagnose.replay.verdict import Case, Observed
from safetrain.errors import UsageError
from safetrain.patching import Lifetime, Patches
from safetrain.recipe import tokens
from safetrain.recipe.names import COUNTERS
from safetrain.state import health, rng
from safetrain.state.snapshot import ModelState
from safetrain.step.passes import Call, Passes, entry_at
from safetrain.text import one_line

_DTYPES = {str(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32)}


def observe(post: Callable[[Observed], None], case: Case, device: str) -> Observed:
    access = {"trust": case.trust, "own": case.own}
    assert case.batch is not None
    batch = loading.load(case.batch, **access)
    if not case.facts and not is_batch(batch):
        raise UsageError(f"{case.batch} is not a batch")
    weights = loading.load_mapping(case.weights, **access) if case.weights else {}
    state = loading.load(case.state, **access) if case.state else {}
    with rebuild.rebuilt(case.recipe) as loop, Patches(Lifetime.EPOCH) as patches:
        bench = _Bench(loop, case, batch, weights, state, patches)
        seen = Observed(device, poisoned=health.poisoned(loop.module.state_dict(), "model"), stage="the step")
        post(seen)
        try:
            _experiment(bench, seen, post)
        except Exception as error:
            if errors.dead_context(error) is None:
                raise
            seen.crash = classify.describe(error)
    return seen


def _experiment(bench: "_Bench", seen: Observed, post: Callable[[Observed], None]) -> None:
    def begin(stage: str) -> None:
        seen.stage = stage
        post(seen)

    with Patches(Lifetime.PASS) as patches:
        tracer = Tracer(bench.loop.module, patches)
        fault = bench.run(bench.batch).fault
    fault = check_inputs(bench.batch) or fault or alignment.check(bench.batch, bench.run)
    if fault is None:
        return
    seen.cause, seen.message, seen.traceback = fault.cause, fault.message, fault.traceback
    seen.module, seen.module_what, seen.lead_up = tracer.module, tracer.what, tracer.lead_up if tracer.module else []
    if seen.poisoned or fault.cause == "oom":
        return
    if fault.cause != "input":
        begin("the step once more")
        seen.wavers = bench.run(bench.batch).fault is None
    if seen.wavers:
        return
    if bench.autocast and fault.cause != "input":
        begin("the step in fp32")
        seen.passes_in_fp32 = bench.run(bench.batch, autocast=()).fault is None
    if not seen.passes_in_fp32 and layouts.count_rows(bench.batch):
        begin("parts of the batch")
        Blame(
            fault, RowParts(bench.batch), tokens.rules_of(bench.loop.arguments, bench.loop.params), bench.run
        ).examine()
        seen.culprits = list(map(asdict, fault.culprits))
    if not seen.passes_in_fp32 and not seen.culprits:
        begin("the step with fresh weights")
        bench.forget_training()
        seen.passes_when_fresh = bench.run(bench.batch).fault is None


class _Bench:
    """The recipe's model in the state of the failed step, to which it returns before each run."""

    def __init__(
        self, loop: Loop, case: Case, batch: Any, weights: dict[str, Any], state: dict[str, Any], patches: Patches
    ) -> None:
        loop.choose_loss(case.facts.get("guard", {}).get("loss"))
        if not loop.has_loss_function:
            raise UsageError(
                "replay needs a function that computes the loss, such as compute_loss, "
                f"and found none in {case.recipe.script.name}"
            )
        self.loop, self.batch = loop, batch
        self._facts = case.facts
        self._model_state = ModelState(loop.module, foreign=loop.arguments.values())
        self._model_state.install(patches)
        self._fresh = copy.deepcopy(loop.module.state_dict())
        try:
            loop.module.load_state_dict(icefall_files.weights_of(weights) if weights else self._fresh)
        except RuntimeError as error:
            raise UsageError(f"the weights in {case.weights} do not fit the recipe: {one_line(error, 400)}") from None
        counters = state.get("counters") or {key: value for key, value in weights.items() if COUNTERS.fullmatch(key)}
        loop.params.update(counters, cur_epoch=self._facts.get("epoch", weights.get("cur_epoch", 1)))
        loop.model.train()
        self._generators = rng.Generators(loop.device)
        if state:
            self._model_state.load(state["model"], loop.device)
            self._generators.restore(state["rng"])
        else:
            _set_batch_count(loop, weights)
        self._start = self._model_state.take(), self._generators.capture()
        self.autocast = _autocast(self._facts, loop)
        loop.scaler = None  # here a bad gradient is a finding, not the scaler's business
        config = parse_settings({"guard": self._facts.get("guard", {"contiguous": False})}).guard
        self._passes = Passes(loop, Replica(loop.model), config)
        self._passes.install(patches)

    def forget_training(self) -> None:
        self._model_state.restore(self._start[0])
        self.loop.module.load_state_dict(self._fresh)
        self._start = self._model_state.take(), self._start[1]

    def run(self, batch: Any, autocast: devices.Autocast | None = None) -> TrialResult:
        self._model_state.restore(self._start[0])
        trainable = {name: each for name, each in self.loop.module.named_parameters() if each.requires_grad}

        def run() -> Any:
            call = self._call(copy.copy(batch))
            self._generators.restore(self._start[1])
            with devices.autocast(self.autocast if autocast is None else autocast):
                return call()

        return self._passes.trial(run, trainable)

    def _call(self, batch: Any) -> Call:
        loop, function = self.loop, self.loop.namespace[self.loop.loss_function]
        sources: dict[str, Callable[[Any], Any]] = {
            "batch": lambda place: entry_at(batch, place),
            "value": lambda value: value,
            "argument": loop.arguments.get,
        }
        given = {name: sources[source](detail) for name, source, detail in self._facts.get("call") or ()}
        if not given and "batch" not in inspect.signature(function).parameters and (made := self._made(batch)):
            return Call(function, *made, batch)
        if not given:
            known = {**loop.arguments, "batch": batch, "is_training": True}
            parameters = inspect.signature(function).parameters
            given = {name: known[name] for name in parameters if name in known}
            if missing := [
                name for name, each in parameters.items() if name not in given and each.default is each.empty
            ]:
                raise UsageError(f"replay cannot tell what to pass as `{missing[0]}` to {function.__name__}")
        args = tuple(value for name, value in given.items() if isinstance(name, int))
        return Call(function, args, {name: value for name, value in given.items() if isinstance(name, str)}, batch)

    def _made(self, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """The loop itself prepares the arguments. What else it does on the way is taken back."""
        params = dict(self.loop.params)
        try:
            return self.loop.loss_call(batch)
        finally:
            self.loop.params.update(params)
            self._model_state.restore(self._start[0])


def _autocast(facts: dict[str, Any], loop: Loop) -> devices.Autocast:
    if facts.get("autocast") is not None:
        dtypes = [_DTYPES[name] for _, name in facts["autocast"]]
    else:
        flags = {"use_fp16": torch.float16, "use_bf16": torch.bfloat16}
        dtypes = [dtype for flag, dtype in flags.items() if loop.params.get(flag)]
    return tuple((loop.device.type, dtype) for dtype in dtypes[:1])


def _set_batch_count(loop: Loop, weights: dict[str, Any]) -> None:
    """icefall's files lack the modules' own attributes. The one that matters is the script's to compute."""
    namespace = loop.namespace
    if "set_batch_count" in namespace:
        loop.params["world_size"] = weights.get("world_size", 1)
        adjusted = namespace.get("get_adjusted_batch_count", lambda params: loop.step)
        namespace["set_batch_count"](loop.model, adjusted(loop.arguments["params"]))
