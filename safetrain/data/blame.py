"""Finding what made a batch fail: some of its cuts, cuts that cannot be together, or a transform.

Blame runs on the faulty rank alone. A cut is named on this evidence: it fails, the rest of the batch passes without it,
and the rest fails again with it. A rule is given as the reason unless the cut still fails once that is mended.

A "part" is the index of a cut or a row in the failed batch.
"""

import bisect
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from safetrain.data import loaders
from safetrain.data.loaders import BatchOrFault
from safetrain.data.parts import Parts
from safetrain.data.rules import BY_NAME, Rules, Utterance, Violation
from safetrain.data.transforms import TransformIndex
from safetrain.patching import do_nothing
from safetrain.policy.faults import NUMERIC, Culprit, Fault
from safetrain.text import one_line, some

_LARGEST_SET = 3  # a fault that needs more cuts than this is taken to come from the batch's size
_DRAWS = 4  # a transform that fails at random is unlikely to fail on one cut so many times in a row

_TRANSFORM_REMEDIES = {"CutConcatenate": "Use --concatenate-cuts false: this recipe needs one supervision in each row."}


@dataclass
class TrialResult:
    """What happened when a batch was tried."""

    fault: Fault | None = None
    violation: Violation | None = None  # a rule that the loss function's arguments or the input values break


Trial = Callable[[Any], TrialResult]


class _RareTrait(NamedTuple):
    """A trait in which some cuts differ, with the rarest and the most usual of their values in this batch."""

    name: str
    rare: object
    usual: object


class Blame:
    """The search for the cause of one fault.

    `trial` runs a batch with no collective and no lasting change. It is None when the step never began.
    """

    def __init__(
        self, fault: Fault, parts: Parts, rules: Rules, trial: Trial | None, beat: Callable[[], None] = do_nothing
    ) -> None:
        self._fault = fault
        self._parts = parts
        self._rules = rules
        self._beat = beat
        self._trial = None if fault.phase == "fetch" else trial
        self._all = list(range(len(parts.ids)))
        self._disabled: Collection[TransformIndex] = parts.transforms  # the transforms that trials run without
        self._results: dict[tuple[object, ...], TrialResult] = {}

    def examine(self, *, search: bool = True) -> None:
        """Fill in the fault's culprits and remedy. Without `search`, only cuts that break a rule are tried."""
        fault = self._fault
        if fault.cause in ("oom", "crash", "dropped") or fault.culprits:
            return
        if fault.phase == "fetch":
            suspects = self._all
        elif self._trial:
            suspects = [part for part in self._all if self._parts.judge(part, self._rules)]
        else:
            return
        failing = [part for part in suspects if self._fails([part])]
        if failing and all(self._is_evident(part) for part in failing):
            self._name(failing)
            return
        if search and not self._fails(self._all):
            transform = self._guilty_transform()
            if transform is not None:
                self._name_transform(transform)
                return
        sets = self._confirmed(self._failing_sets([[part] for part in failing], search=search))
        self._name(_single_parts(sets), [members for members in sets if len(members) > 1])

    # Trials

    def _try(self, chosen: Sequence[int]) -> TrialResult:
        """Try a batch of the chosen parts, unless that has been done before with the same transforms."""
        parts = tuple(sorted(chosen))
        key = (parts, tuple(self._disabled))
        if key not in self._results:
            self._results[key] = self._run(self._parts.batch(parts, self._disabled))
        return self._results[key]

    def _run(self, made: BatchOrFault) -> TrialResult:
        self._beat()
        batch, fault = made
        if fault is not None and (fault.cause == "oom" or fault.culprits):
            return TrialResult()  # an OOM, or bad noise that was mixed in, says nothing of the chosen parts
        if fault is not None and fault.cause == "load":
            return TrialResult(fault, self._rules.judge(Utterance(load_error=fault.message)))
        violation = self._judge_values(batch)
        result = self._trial(batch) if self._trial and fault is None else TrialResult(fault)
        if result.fault is None or result.fault.cause == "oom":
            return TrialResult()
        return TrialResult(result.fault, violation or result.violation)

    def _judge_values(self, batch: object) -> Violation | None:
        for _, values in loaders.inputs_of(batch):
            if violation := self._rules.judge(Utterance(values=values)):
                return violation
        return None

    def _fails(self, chosen: Sequence[int], like: Fault | None = None) -> bool:
        """Whether a batch of the chosen parts fails. If `like` is given, it must fail in that way."""
        if not chosen:
            return False
        fault = self._try(chosen).fault
        return fault is not None and (like is None or fault.is_like(like))

    def _is_evident(self, part: int) -> bool:
        """Whether the part's own failure proves it bad in any company: it does not load, or its numbers show why."""
        result = self._try([part])
        if result.fault is None or result.violation is None:
            return False
        return self._fault.phase == "fetch" or (result.fault.cause in NUMERIC and result.fault.is_like(self._fault))

    # The search

    def _failing_sets(self, known: list[list[int]], *, search: bool) -> list[list[int]]:
        """Take the `known` sets out of the batch, and then the smallest failing sets, until the rest passes.

        Returns all the sets that were taken out. If the rest never passes, only evidently bad cuts are returned.
        """
        sets = list(known)
        if not search and not sets:
            return sets
        most = len(sets) + max(2, len(self._all) // 3)
        while rest := self._rest(sets):
            fault = self._try(rest).fault
            if fault is None:
                break
            smallest = None
            if search and len(sets) < most:
                smallest = self._smallest_failing(rest, fault)
            if smallest is None:
                return [[part] for part in _single_parts(sets) if self._is_evident(part)]
            if len(smallest) > 1:
                smallest = self._with_those_alike(smallest, rest)
            sets.append(smallest)
        return sets

    def _rest(self, sets: Sequence[Sequence[int]]) -> list[int]:
        return [part for part in self._all if not any(part in members for members in sets)]

    def _smallest_failing(self, chosen: list[int], like: Fault) -> list[int] | None:
        """Find a smallest subset of `chosen` that fails in that way, or None if it needs too many cuts.

        It halves while one half fails. Then it finds each member as the end of the shortest prefix that still fails.
        """
        while half := self._failing_half(chosen, like):
            chosen = half
        members: list[int] = []
        while not self._fails(members, like):
            if len(members) == _LARGEST_SET or not chosen:
                return None
            last = self._shortest_failing_prefix(chosen, members, like) - 1
            members = [chosen[last], *members]
            chosen = chosen[:last]
        return members

    def _failing_half(self, chosen: list[int], like: Fault) -> list[int] | None:
        if len(chosen) < 2:
            return None
        middle = len(chosen) // 2
        for half in (chosen[:middle], chosen[middle:]):
            if self._fails(half, like):
                return half
        return None

    def _shortest_failing_prefix(self, chosen: list[int], members: list[int], like: Fault) -> int:
        """Return how many of the first parts of `chosen` it takes to fail together with `members`."""

        def fails(length: int) -> bool:
            return self._fails(members + chosen[:length], like)

        return bisect.bisect_left(range(len(chosen)), True, lo=1, key=fails)

    def _with_those_alike(self, members: list[int], among: list[int]) -> list[int]:
        """If the members differ in a trait, add all other parts that have the rarer value of it."""
        trait = self._rare_trait(members)
        if trait is None:
            return members
        alike = self._having(trait.name, trait.rare, among)
        return members + [part for part in alike if part not in members]

    def _rare_trait(self, members: Sequence[int]) -> _RareTrait | None:
        """Return the first trait in which the members differ."""
        for name in self._parts.traits(members[0]):
            values = {self._parts.traits(part)[name] for part in members}
            if len(values) > 1:
                tally = Counter(self._parts.traits(part)[name] for part in self._all)
                ordered = sorted(values, key=lambda value: (tally[value], str(value)))
                return _RareTrait(name, rare=ordered[0], usual=ordered[-1])
        return None

    def _having(self, trait: str, value: object, among: Sequence[int]) -> list[int]:
        return [part for part in among if self._parts.traits(part)[trait] == value]

    def _confirmed(self, sets: list[list[int]]) -> list[list[int]]:
        """Return the sets that also fail beside the rest, provided that one of them then fails as the batch did."""
        rest = self._rest(sets)
        if not rest:
            # No innocent cut shows that a batch can pass at all, so a single cut must also break a rule.
            sets = [members for members in sets if len(members) > 1 or self._violation(members[0])]
        failing = [members for members in sets if self._fails(rest + members)]
        if any(self._fails(rest + members, self._fault) for members in failing):
            return failing
        return []

    def _guilty_transform(self) -> TransformIndex | None:
        """Find the transform that makes the batch fail, given that the batch passes without any.

        If there is one, all later trials run with the transforms.
        """
        indices = list(self._parts.transforms)
        self._disabled = ()
        if indices and self._fails(self._all, self._fault):
            if len(indices) == 1:
                return indices[0]
            for index in indices:
                if not self._run(self._parts.batch(self._all, without=[index])).fault:
                    return index
        self._disabled = indices
        return None

    # The findings

    def _violation(self, part: int) -> Violation | None:
        """Return the broken rule that explains why the part fails by itself."""
        result = self._try([part])
        by_rule = self._parts.judge(part, self._rules)
        if by_rule is None or result.fault is None:
            return result.violation or by_rule
        mended_by = BY_NAME[by_rule.rule].mended_by
        if not mended_by:
            return result.violation or by_rule
        if result.violation and result.fault.cause != "load":
            return result.violation
        # The rule is not the reason if the cut fails in the same way once it keeps to the rule.
        text = self._good_word(other_than=part) if mended_by == "text" else None
        mended = self._parts.mended(part, text)
        fault_when_mended = None if mended is None else self._run(mended).fault
        if fault_when_mended is not None and fault_when_mended.is_like(result.fault):
            return result.violation
        return by_rule

    def _good_word(self, *, other_than: int) -> str:
        """Return a word that the tokenizer should accept: the first one of a cut that breaks no rule."""
        for part in self._all:
            if part == other_than or self._parts.judge(part, self._rules):
                continue
            for text in self._parts.utterance(part).texts or ():
                if words := text.split():
                    return words[0]
        return "A"

    def _name(self, alone: Sequence[int], sets: Sequence[Sequence[int]] = ()) -> None:
        """Blame the parts that fail `alone` and the `sets` that fail together, and give their most common remedy."""
        fault = self._fault
        remedies: Counter[str] = Counter()
        for part in sorted(alone):
            own_fault = self._try([part]).fault
            assert own_fault is not None
            if violation := self._violation(part):
                fault.culprits.append(self._culprit(part, violation.reason, in_itself=True))
                remedies[BY_NAME[violation.rule].remedy] += 1
            else:
                # An error outside the model, as from a tokenizer, cannot depend on the weights.
                is_certain = own_fault.cause == "exception" and not own_fault.in_model
                reason = f"fails by itself: {own_fault.message}"
                fault.culprits.append(self._culprit(part, reason, in_itself=is_certain))
        for members in sets:
            fault.culprits += self._incompatible(members, remedies)
        fault.remedy = remedies.most_common(1)[0][0] if remedies else ""

    def _culprit(self, part: int, reason: str, *, in_itself: bool = False) -> Culprit:
        cut_id = self._parts.ids[part]
        if in_itself and self._parts.named:  # a row without a real id cannot be banned
            return Culprit(cut_id, reason, in_itself=True, fingerprint=self._parts.fingerprint(part), part=part)
        return Culprit(cut_id, reason, part=part)

    def _incompatible(self, members: Sequence[int], remedies: Counter[str]) -> list[Culprit]:
        """Return the culprits among parts that fail only together, and count their remedy in `remedies`."""
        ids = self._parts.ids
        if trait := self._rare_trait(members):
            if trait.name in BY_NAME:
                remedies[BY_NAME[trait.name].remedy] += 1
            return self._odd_ones(members, trait)
        if len({ids[part] for part in members}) == 1:
            remedies["Give each cut an id of its own, as CutSet.repeat does without preserve_id."] += 1
            return [self._culprit(members[0], "comes twice in this batch, and fails only so")]
        sizes = " and ".join(str(self._parts.utterance(part).frames or "unknown") for part in members)
        culprits = []
        for part in members:
            others = some(one_line(ids[other]) for other in members if other != part)
            reason = f"passes alone, and fails beside {others}. These cuts have {sizes} frames"
            culprits.append(self._culprit(part, reason))
        return culprits

    def _odd_ones(self, members: Sequence[int], trait: _RareTrait) -> list[Culprit]:
        """Return the members that have the trait's rare value, as culprits."""
        usual_id = self._parts.ids[self._having(trait.name, trait.usual, members)[0]]
        is_feature_size = trait.name == "feature size"
        has = f"{trait.rare} features a frame" if is_feature_size else f"the {trait.name} {trait.rare}"
        reason = f"has {has}, and cannot share a batch with cut {one_line(usual_id)}, which has {trait.usual}"
        odd_parts = self._having(trait.name, trait.rare, members)
        return [self._culprit(part, reason, in_itself=is_feature_size) for part in odd_parts]

    def _name_transform(self, index: TransformIndex) -> None:
        """Blame the cuts on which the transform always fails. If there are none, blame the transform itself."""
        fault = self._fault
        name = self._parts.transforms[index]
        for part in _single_parts(self._confirmed(self._failing_sets([], search=True))):
            if all(self._run(self._parts.batch([part])).fault for _ in range(_DRAWS)):
                fault.culprits.append(self._culprit(part, f"fails, but only with augmentation by {name}"))
        if not fault.culprits:
            fault.message += f". The same cuts pass without the transform {name}"
            fault.remedy = _TRANSFORM_REMEDIES.get(name, f"Mend {name}, or train without it.")
            fault.drawn = True


def _single_parts(sets: list[list[int]]) -> list[int]:
    """Return the parts that form a set by themselves."""
    return [members[0] for members in sets if len(members) == 1]
