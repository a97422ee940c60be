"""The experiments of a replay on one device. They run in a child process, and post what they know as they go."""

import copy
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from safetrain.adapt.loop import Loop
from safetrain.backend import classify, devices, errors
from safetrain.backend.ddp import Replica
from safetrain.checkpoint import icefall_files, loading
from safetrain.config import parse_settings
from safetrain.conventions.names import COUNTERS, EPOCH, WORLD_SIZE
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
from safetrain.state import bytecode, health, rng
from safetrain.state.snapshot import ModelState
from safetrain.step.call import Call, entry_at
from safetrain.step.passes import Passes
from safetrain.text import one_line

_DTYPES = {str(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32)}


def observe(post: Callable[[Observed], None], case: Case, device: str) -> Observed:
    """Replay the case, and return what was seen. `children.ask` calls this in the child process."""
    access = {"trust": case.trust, "own": case.own}
    assert case.batch is not None
    batch = loading.load(case.batch, **access)
    if not case.facts and not is_batch(batch):
        raise UsageError(f"{case.batch} is not a batch")
    weights = loading.load_mapping(case.weights, **access) if case.weights else {}
    state = loading.load(case.state, **access) if case.state else {}
    with rebuild.rebuilt(case.recipe) as loop, Patches(Lifetime.EPOCH) as patches:
        step = _FailedStep(loop, case, batch, weights, state, patches)
        seen = Observed(device, poisoned=health.poisoned(loop.module.state_dict(), "model"), stage="the step")
        post(seen)
        try:
            _experiment(step, seen, post)
        except Exception as error:
            if errors.dead_context(error) is None:
                raise
            seen.crash = classify.describe(error)
    return seen


def _experiment(step: "_FailedStep", seen: Observed, post: Callable[[Observed], None]) -> None:
    """Run the step, and if it fails, vary one thing at a time until something explains the failure."""

    def begin(stage: str) -> None:
        seen.stage = stage
        post(seen)

    with Patches(Lifetime.PASS) as patches:
        tracer = Tracer(step.loop.module, patches)
        fault = step.run(step.batch).fault
    fault = check_inputs(step.batch) or fault or alignment.check(step.batch, step.run)
    if fault is None:
        return
    seen.cause = fault.cause
    seen.message = fault.message
    seen.traceback = fault.traceback
    if tracer.module:
        seen.module = tracer.module
        seen.module_what = tracer.what
        seen.lead_up = tracer.lead_up
    if seen.poisoned or fault.cause == "oom":
        return
    if fault.cause != "input":
        begin("the step once more")
        seen.wavers = step.run(step.batch).fault is None
    if seen.wavers:
        return
    if step.autocast and fault.cause != "input":
        begin("the step in fp32")
        seen.passes_in_fp32 = step.run(step.batch, autocast=()).fault is None
    if seen.passes_in_fp32:
        return
    if layouts.count_rows(step.batch):
        begin("parts of the batch")
        parts = RowParts(step.batch)
        rules = tokens.rules_of(step.loop.arguments, step.loop.params)
        Blame(fault, parts, rules, step.run).examine()
        seen.culprits = list(map(asdict, fault.culprits))
    if not seen.culprits:
        begin("the step with fresh weights")
        step.forget_training()
        seen.passes_when_fresh = step.run(step.batch).fault is None


class _FailedStep:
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
        self.loop = loop
        self.batch = batch
        self._facts = case.facts
        self._model_state = ModelState(loop.module, foreign=loop.arguments.values())
        self._model_state.install(patches)
        self._fresh = copy.deepcopy(loop.module.state_dict())
        try:
            loop.module.load_state_dict(icefall_files.weights_of(weights) if weights else self._fresh)
        except RuntimeError as error:
            raise UsageError(f"the weights in {case.weights} do not fit the recipe: {one_line(error, 400)}") from None
        counters = state.get("counters") or {key: value for key, value in weights.items() if COUNTERS.fullmatch(key)}
        loop.params.update({**counters, EPOCH: self._facts.get("epoch", weights.get(EPOCH, 1))})
        loop.model.train()
        self._generators = rng.Generators(loop.device)
        if state:
            self._model_state.load(state["model"], loop.device)
            self._generators.restore(state["rng"])
        else:
            _set_batch_count(loop, weights)
        self._model_at_start = self._model_state.take()
        self._rng_at_start = self._generators.capture()
        self.autocast = _autocast(self._facts, loop)
        loop.scaler = None  # Here a bad gradient is a finding, and must not pass as the scaler's overflow.
        config = parse_settings({"guard": self._facts.get("guard", {"contiguous": False})}).guard
        self._passes = Passes(loop, Replica(loop.model), config)
        self._passes.install(patches)

    def forget_training(self) -> None:
        """Make later runs start from the untrained weights."""
        self._model_state.restore(self._model_at_start)
        self.loop.module.load_state_dict(self._fresh)
        self._model_at_start = self._model_state.take()

    def run(self, batch: Any, autocast: devices.Autocast | None = None) -> TrialResult:
        """Run forward and backward on `batch`, by default under the failed step's autocast."""
        self._model_state.restore(self._model_at_start)
        trainable = {name: each for name, each in self.loop.module.named_parameters() if each.requires_grad}

        def run() -> Any:
            call = self._call(copy.copy(batch))
            self._generators.restore(self._rng_at_start)
            with devices.autocast(self.autocast if autocast is None else autocast):
                return call()

        return self._passes.trial(run, trainable)

    def _call(self, batch: Any) -> Call:
        """Return the call of the loss function on `batch`, as the incident recorded it if it did."""
        function = self.loop.namespace[self.loop.loss_function]
        if recorded := self._facts.get("call"):
            return self._recorded_call(function, recorded, batch)
        if "batch" not in bytecode.signature_of(function).parameters and (made := self._made_by_loop(batch)):
            args, kwargs = made
            return Call(function, args, kwargs, batch)
        return Call(function, (), self._keywords_by_name(function, batch), batch)

    def _recorded_call(self, function: Callable[..., Any], recorded: list[Any], batch: Any) -> Call:
        """Rebuild a call from its record, which gives each argument's position or keyword, and where it came from."""
        readers: dict[str, Callable[[Any], Any]] = {
            "batch": lambda path: entry_at(batch, path),
            "value": lambda value: value,
            "argument": self.loop.arguments.get,
        }
        given = {key: readers[origin](detail) for key, origin, detail in recorded}
        args = tuple(value for key, value in given.items() if isinstance(key, int))
        kwargs = {key: value for key, value in given.items() if isinstance(key, str)}
        return Call(function, args, kwargs, batch)

    def _keywords_by_name(self, function: Callable[..., Any], batch: Any) -> dict[str, Any]:
        """Give each parameter of the loss function the loop's argument of the same name."""
        known = {**self.loop.arguments, "batch": batch, "is_training": True}
        keywords = {}
        for name, parameter in bytecode.signature_of(function).parameters.items():
            if name in known:
                keywords[name] = known[name]
            elif parameter.default is parameter.empty:
                raise UsageError(f"replay cannot tell what to pass as `{name}` to {function.__name__}")
        return keywords

    def _made_by_loop(self, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Let the loop itself prepare the arguments. Whatever else it does on the way is taken back."""
        params = dict(self.loop.params)
        try:
            return self.loop.loss_call(batch)
        finally:
            self.loop.params.update(params)
            self._model_state.restore(self._model_at_start)


def _autocast(facts: dict[str, Any], loop: Loop) -> devices.Autocast:
    if facts.get("autocast") is not None:
        dtypes = [_DTYPES[name] for _, name in facts["autocast"]]
    else:
        flags = {"use_fp16": torch.float16, "use_bf16": torch.bfloat16}
        dtypes = [dtype for flag, dtype in flags.items() if loop.params.get(flag)]
    if not dtypes:
        return ()
    return ((loop.device.type, dtypes[0]),)


def _set_batch_count(loop: Loop, weights: dict[str, Any]) -> None:
    """Have the script set its modules' batch count. icefall's files lack such attributes, and this one matters."""
    namespace = loop.namespace
    if "set_batch_count" in namespace:
        loop.params[WORLD_SIZE] = weights.get(WORLD_SIZE, 1)
        adjusted = namespace.get("get_adjusted_batch_count", lambda params: loop.step)
        namespace["set_batch_count"](loop.model, adjusted(loop.arguments["params"]))
