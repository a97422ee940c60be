"""Finding what made a batch fail: some of its cuts, cuts that cannot be together, or a transform.

It runs on the faulty rank alone. A cut is named on this evidence: it fails, the rest of the batch passes without it,
and the rest fails again with it. A rule is given as the reason unless the cut still fails once that is mended.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from safetrain.data import loaders, transforms
from safetrain.data.parts import Made, Parts
from safetrain.data.rules import BY_NAME, Rules, Utterance, Violation
from safetrain.patching import do_nothing
from safetrain.policy.faults import NUMERIC, Culprit, Fault
from safetrain.text import one_line, some

_LARGEST_SET = 3  # a fault that needs more cuts than that follows the batch's size
_DRAWS = 4  # a transform that fails at random is unlikely to meet one cut that often

_FLAGS = {"CutConcatenate": "Use --concatenate-cuts false: this recipe needs one supervision in each row."}

Chosen = Sequence[int]


@dataclass
class TrialResult:
    fault: Fault | None = None
    violation: Violation | None = None  # what the loss function's own arguments, or the input values, show


Trial = Callable[[Any], TrialResult]


class Blame:
    """`trial` runs a batch with no collective and no lasting change. It is None when the step never began."""

    def __init__(
        self, fault: Fault, parts: Parts, rules: Rules, trial: Trial | None, beat: Callable[[], None] = do_nothing
    ) -> None:
        self._fault, self._parts, self._rules, self._beat = fault, parts, rules, beat
        self._trial = trial if fault.phase != "fetch" else None
        self._all = list(range(len(parts.ids)))
        self._without: Collection[transforms.Place] = parts.transforms
        self._known: dict[tuple[object, ...], TrialResult] = {}

    def examine(self, *, search: bool = True) -> None:
        """Fill in the fault's culprits and remedy. Without `search`, only cuts that break a rule are tried."""
        fault = self._fault
        if fault.cause in ("oom", "crash", "dropped") or fault.culprits or not (self._trial or fault.phase == "fetch"):
            return
        suspects = [part for part in self._all if fault.phase == "fetch" or self._parts.judge(part, self._rules)]
        failing = [part for part in suspects if self._fails([part])]
        if failing and all(map(self._is_evident, failing)):
            return self._name(failing)
        if search and not self._fails(self._all) and (guilty := self._guilty_transform()):
            return self._name_transform(guilty)
        sets = self._needed(self._peeled([[part] for part in failing], search=search))
        self._name([each[0] for each in sets if len(each) == 1], [each for each in sets if len(each) > 1])

    # Trials

    def _try(self, chosen: Chosen) -> TrialResult:
        key = tuple(sorted(chosen)), tuple(self._without)
        if key not in self._known:
            self._known[key] = self._run(self._parts.batch(key[0], self._without))
        return self._known[key]

    def _run(self, made: Made) -> TrialResult:
        self._beat()
        batch, fault = made
        if fault is not None and (fault.cause == "oom" or fault.culprits):  # which says nothing of the chosen parts
            return TrialResult()
        if fault is not None and fault.cause == "load":
            return TrialResult(fault, self._rules.judge(Utterance(load_error=fault.message)))
        judged = (self._rules.judge(Utterance(values=values)) for _, values in loaders.inputs_of(batch))
        violation = next(filter(None, judged), None)
        outcome = self._trial(batch) if self._trial and fault is None else TrialResult(fault)
        if outcome.fault is None or outcome.fault.cause == "oom":
            return TrialResult()
        return TrialResult(outcome.fault, violation or outcome.violation)

    def _fails(self, chosen: Chosen, like: Fault | None = None) -> bool:
        fault = self._try(chosen).fault if chosen else None
        return fault is not None and (like is None or fault.is_like(like))

    def _is_evident(self, part: int) -> bool:
        """Whether its own failure proves it bad in any company: it does not load, or its numbers show why."""
        outcome = self._try([part])
        if outcome.fault is None or outcome.violation is None:
            return False
        return self._fault.phase == "fetch" or (outcome.fault.cause in NUMERIC and outcome.fault.is_like(self._fault))

    # The search

    def _peeled(self, sets: list[list[int]], *, search: bool) -> list[list[int]]:
        """Take out the smallest failing sets until the rest passes. If it never does, only evident ones count."""
        most = len(sets) + max(2, len(self._all) // 3)
        while (rest := self._rest(sets)) and (search or sets) and (fault := self._try(rest).fault):
            smallest = self._smallest(rest, fault) if search and len(sets) < most else None
            if smallest is None:
                return [each for each in sets if len(each) == 1 and self._is_evident(each[0])]
            sets = [*sets, smallest if len(smallest) == 1 else self._odd_ones(smallest, rest)]
        return sets

    def _rest(self, sets: Sequence[Chosen]) -> list[int]:
        return [part for part in self._all if not any(part in each for each in sets)]

    def _smallest(self, chosen: list[int], like: Fault) -> list[int] | None:
        """Halve while one half fails. Then find each member as the end of the shortest stretch that still fails."""
        while half := next((each for each in _halves(chosen) if self._fails(each, like)), None):
            chosen = half
        members: list[int] = []
        while not self._fails(members, like):
            if len(members) == _LARGEST_SET or not chosen:
                return None
            low, high = 1, len(chosen)
            while low < high:
                middle = (low + high) // 2
                low, high = (low, middle) if self._fails(members + chosen[:middle], like) else (middle + 1, high)
            members, chosen = [chosen[low - 1], *members], chosen[: low - 1]
        return members

    def _odd_ones(self, members: list[int], among: list[int]) -> list[int]:
        """`members`, and all others that have the rarer value of a trait in which those differ."""
        rare = self._rare_trait(members)
        alike = [part for part in among if rare and self._parts.traits(part)[rare[0]] == rare[1]]
        return list(dict.fromkeys(members + alike))

    def _rare_trait(self, members: Chosen) -> tuple[str, object, object] | None:
        """Its name, the rarer of the members' values in this batch, and the more usual one."""
        for name in self._parts.traits(members[0]):
            if len(values := {self._parts.traits(part)[name] for part in members}) > 1:
                tally = Counter(self._parts.traits(part)[name] for part in self._all)
                ordered = sorted(values, key=lambda value: (tally[value], str(value)))
                return name, ordered[0], ordered[-1]
        return None

    def _needed(self, sets: list[list[int]]) -> list[list[int]]:
        """Those that fail in the company of the rest too, provided that one of them fails as the batch did."""
        rest = self._rest(sets)
        if not rest:  # nothing innocent shows that a batch can pass at all
            sets = [each for each in sets if len(each) > 1 or self._violation(each[0])]
        outcomes = [(each, self._try(rest + each).fault) for each in sets]
        if not any(fault and fault.is_like(self._fault) for _, fault in outcomes):
            return []
        return [each for each, fault in outcomes if fault]

    def _guilty_transform(self) -> transforms.Place | None:
        """The batch passes without transforms. From here on, trials have them."""
        places = list(self._parts.transforms)
        self._without = ()
        if not places or not self._fails(self._all, self._fault):
            self._without = places
            return None
        passing = (place for place in places if not self._run(self._parts.batch(self._all, [place])).fault)
        guilty = next(passing, None) if len(places) > 1 else places[0]
        self._without = places if guilty is None else ()
        return guilty

    # The findings

    def _violation(self, part: int) -> Violation | None:
        """The rule that explains why the part fails by itself."""
        outcome, by_rule = self._try([part]), self._parts.judge(part, self._rules)
        if by_rule and outcome.fault and (mends := BY_NAME[by_rule.rule].mended_by):
            if outcome.violation and outcome.fault.cause != "load":
                return outcome.violation
            words = (text.split() for each in self._all if each != part for text in self._texts(each))
            mended = self._parts.mended(part, next(filter(None, words), ["A"])[0] if mends == "text" else None)
            still = mended and self._run(mended).fault
            return outcome.violation if still and still.is_like(outcome.fault) else by_rule
        return outcome.violation or by_rule

    def _texts(self, part: int) -> Sequence[str]:
        return () if self._parts.judge(part, self._rules) else self._parts.utterance(part).texts or ()

    def _name(self, alone: Chosen, sets: Sequence[Chosen] = ()) -> None:
        fault, remedies = self._fault, Counter[str]()
        for part in sorted(alone):
            own, violation = self._try([part]).fault, self._violation(part)
            assert own is not None
            reason = violation.reason if violation else f"fails by itself: {own.message}"
            # An error outside the model, as from a tokenizer, cannot depend on the weights.
            certain = bool(violation) or (own.cause == "exception" and not own.in_model)
            fault.culprits.append(self._culprit(part, reason, in_itself=certain))
            remedies.update([BY_NAME[violation.rule].remedy] if violation else [])
        for members in sets:
            fault.culprits += self._incompatible(members, remedies)
        fault.remedy = max(remedies, key=remedies.__getitem__, default="")

    def _culprit(self, part: int, reason: str, *, in_itself: bool = False) -> Culprit:
        in_itself = in_itself and self._parts.named
        return Culprit(
            self._parts.ids[part], reason, in_itself, self._parts.fingerprint(part) if in_itself else "", part
        )

    def _incompatible(self, members: Chosen, remedies: Counter[str]) -> list[Culprit]:
        ids = self._parts.ids
        if rare := self._rare_trait(members):
            name, odd, usual = rare
            other = next(ids[part] for part in members if self._parts.traits(part)[name] == usual)
            has = f"{odd} features a frame" if name == "feature size" else f"the {name} {odd}"
            reason = f"has {has}, and cannot share a batch with cut {one_line(other)}, which has {usual}"
            remedies.update([BY_NAME[name].remedy] if name in BY_NAME else [])
            odd_ones = [part for part in members if self._parts.traits(part)[name] == odd]
            return [self._culprit(part, reason, in_itself=name == "feature size") for part in odd_ones]
        if len({ids[part] for part in members}) == 1:
            remedies.update(["Give each cut an id of its own, as CutSet.repeat does without preserve_id."])
            return [self._culprit(members[0], "comes twice in this batch, and fails only so")]
        sizes = " and ".join(str(self._parts.utterance(part).frames or "unknown") for part in members)
        reason = "passes alone, and fails beside {}. These cuts have {} frames"
        return [
            self._culprit(part, reason.format(some(one_line(ids[each]) for each in members if each != part), sizes))
            for part in members
        ]

    def _name_transform(self, place: transforms.Place) -> None:
        name, fault = self._parts.transforms[place], self._fault
        alone = [each[0] for each in self._needed(self._peeled([], search=True)) if len(each) == 1]
        for part in alone:
            if all(self._run(self._parts.batch([part])).fault for _ in range(_DRAWS)):
                fault.culprits.append(self._culprit(part, f"fails, but only with augmentation by {name}"))
        if not fault.culprits:
            fault.message += f". The same cuts pass without the transform {name}"
            fault.remedy = _FLAGS.get(name, f"Mend {name}, or train without it.")
            fault.drawn = True


def _halves(chosen: list[int]) -> list[list[int]]:
    return [chosen[: len(chosen) // 2], chosen[len(chosen) // 2 :]] if len(chosen) > 1 else []
