"""Looking for training that is finite but wrong. Each rank notes what it sees, and now and then all compare notes."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from safetrain.backend import devices
from safetrain.backend.ddp import Replica
from safetrain.backend.votes import VoteGroup
from safetrain.corpus import lost_text
from safetrain.corpus.lost_text import LostText
from safetrain.data import identity, layouts
from safetrain.data.feed import Feed, Fetched
from safetrain.data.rules import BY_NAME, SILENT, Rules, Utterance, Violation
from safetrain.fuse import Fuse
from safetrain.policy.alarms import Alarm
from safetrain.policy.repeats import Drawn, LoaderInfo, Repeats
from safetrain.policy.waits import Times, Waits
from safetrain.recipe import tokens
from safetrain.records.ledger import Page
from safetrain.state.training import Training
from safetrain.step.hooks import Measures
from safetrain.text import one_line
from safetrain.watch.weights import Digests, WeightWatch

_EARLY, _EVERY = (4, 8, 16, 32, 64, 128), 200  # a process's steps after which the ranks compare
_DIGESTS_FROM = 16
# For each warning about cuts: what it means, and the share of all cuts, or else the number, that it takes.
_ABOUT_CUTS = {
    "unaligned": ("cannot be aligned, and the recipe masks their loss, so they teach nothing", 0.01, 3),
    "unknown_tokens": ("do not fit the tokenizer, so the model cannot learn their words", 0.02, None),
    "long_transcripts": ("have transcripts far too long for their audio, and are trained all the same", 0.01, 1),
}
_MOST_LOST = 0.01  # of an epoch's good data


@dataclass
class _Notes:
    """One rank's, since the last comparison."""

    drawn: list[Drawn] = field(default_factory=list)
    times: list[Times] = field(default_factory=list)
    cuts: Counter[str] = field(default_factory=Counter)  # by their warning, and all of them under ""
    examples: dict[str, tuple[str, Violation]] = field(default_factory=dict)
    lost_text: LostText = field(default_factory=LostText)
    steps: int = 0
    digests: Digests = field(default_factory=dict)
    alarms: list[Alarm] = field(default_factory=list)


class HealthCheck:
    def __init__(self, votes: VoteGroup) -> None:
        self.weights = WeightWatch()
        self.is_due = False
        self._votes, self._notes, self._steps = votes, _Notes(), 0
        self._repeats, self._waits, self._cuts = Repeats(), Waits(), Counter[str]()
        self._examples: dict[str, tuple[str, Violation]] = {}
        self._lost_text = LostText()
        self._sources: dict[str, LoaderInfo] = {}
        self._rules, self._workers = Rules(), 0
        self._fuse = Fuse("the watch for training that is wrong but finite")

    def begin(self, loop: Training, feeds: Iterable[Feed]) -> None:
        """At an epoch's start."""
        self._fuse.run(self._begin, loop, feeds)

    def _begin(self, loop: Training, feeds: Iterable[Feed]) -> None:
        self._sources = {feed.name: identity.loader_info(feed) for feed in feeds}
        self._rules = tokens.rules_of(loop.arguments, loop.params)
        self._workers = getattr(loop.train_dl, "num_workers", 0)
        self.weights.begin(loop)
        self.start_over()

    @property
    def is_due_next(self) -> bool:
        """Whether it will be once the step in hand is trained. That step's vote can then carry the request."""
        return _compares_after(self._steps + 1)

    def start_over(self) -> None:
        """From here on, cuts that came before may come again."""
        self._repeats.start_over()
        self._notes.drawn.clear()

    def see_gradients(self, *, reduced: bool) -> None:
        self._fuse.run(self.weights.see_gradients, reduced=reduced)

    def trained(self, feed: Feed, fetched: Fetched, measures: Measures, seconds: float) -> None:
        self._steps += 1
        self.is_due |= _compares_after(self._steps)
        self._fuse.run(self._note, feed, fetched, measures, seconds)

    def _note(self, feed: Feed, fetched: Fetched, measures: Measures, seconds: float) -> None:
        notes, weights = self._notes, self.weights
        weights.steps += 1
        notes.drawn.append(identity.drawn(feed, fetched, self._sources[feed.name], self._repeats.follows))
        notes.times.append(Times(seconds, measures.loading, seconds - measures.loading - measures.waiting))
        notes.cuts[""] += layouts.count_rows(fetched.batch)
        seconds_of = _seconds_by_text(fetched) if measures.seen else {}
        for utterance in measures.seen:
            if utterance.texts:
                utterance.seconds = seconds_of.get(utterance.texts[0])
            self._judge(utterance, fetched)
        if weights.steps == 1:
            weights.read_digests()
        if self._steps + 1 >= _DIGESTS_FROM and _compares_after(self._steps + 1):
            weights.take_digests()

    def _judge(self, utterance: Utterance, fetched: Fetched) -> None:
        violation = None
        with contextlib.suppress(Exception):  # a rule may try the tokenizer on another text
            violation = self._rules.judge(utterance, SILENT) if utterance.texts else Rules().judge(utterance, SILENT)
        if violation and (warning := BY_NAME[violation.rule].warning):
            self._notes.cuts[warning] += 1
            if warning not in self._notes.examples:
                self._notes.examples[warning] = _name(utterance, fetched), violation
        elif utterance.texts and self._lost_text.cuts < lost_text.ENOUGH:
            with contextlib.suppress(Exception):  # The tokenizer may have given pieces, and no ids.
                self._notes.lost_text.add(utterance.texts[0], utterance.tokens or (), self._rules)

    def compare(
        self, loop: Training, replica: Replica, *, ended: bool = False, whole_epoch: bool = False
    ) -> list[Alarm]:
        """A collective call between steps, or when the epoch has `ended`."""
        notes, self._notes, self.is_due = self._notes, _Notes(), False
        notes.steps = self._steps
        self._fuse.run(self._note_weights, notes, loop, ended=ended, whole_epoch=whole_epoch)
        blown, ranks = zip(*self._votes.gather((self._fuse.is_blown, notes)), strict=True)
        self._steps = max(own.steps for own in ranks)
        self._fuse.is_blown = any(blown)
        return self._fuse.run(self._alarms, ranks, loop, replica) or []

    def _note_weights(self, notes: _Notes, loop: Training, *, ended: bool, whole_epoch: bool) -> None:
        if ended:
            self.weights.take_digests()
            devices.synchronize(loop.device)
        notes.digests = self.weights.read_digests()
        notes.alarms = list(self.weights.alarms(loop, whole_epoch=whole_epoch)) if notes.digests else []

    def _alarms(self, ranks: Sequence[_Notes], loop: Training, replica: Replica) -> list[Alarm]:
        # Without DDP's reduction, a module may get its gradients on another rank.
        alarms = [
            each for each in ranks[0].alarms if all(each.key in {other.key for other in own.alarms} for own in ranks)
        ]
        alarms += self._about_cuts(ranks)
        alarms += self._waits.add(
            [own.times for own in ranks], on_gpus=devices.is_gpu(loop.device), workers=self._workers
        )
        # A rank whose error led to a rollback has counted one step less, and took its digests after another step.
        in_step = len({own.steps for own in ranks}) == 1
        found = (
            self._repeats.add([own.drawn for own in ranks]),
            self.weights.drift([own.digests for own in ranks], replica) if in_step else None,
        )
        return alarms + [each for each in found if each]

    def _about_cuts(self, ranks: Sequence[_Notes]) -> Iterator[Alarm]:
        for own in ranks:
            self._cuts += own.cuts
            self._lost_text += own.lost_text
            self._examples = own.examples | self._examples
        if alarm := self._lost_text.alarm():
            yield alarm
        for warning, (name, violation) in self._examples.items():
            meaning, share, enough = _ABOUT_CUTS.get(warning, (f"break the rule `{violation.rule}`", 0.01, None))
            bad, total = self._cuts[warning], max(self._cuts[""], self._cuts[warning])
            if bad >= (enough or total + 1) or bad >= max(share * total, 1 if enough else 3):
                seen = f"{bad} of {total} cuts so far {meaning}. {name} {violation.reason}"
                yield Alarm(warning, seen, f"{BY_NAME[violation.rule].remedy} `safetrain check` lists them.")


def _compares_after(step: int) -> bool:
    return step in _EARLY or step % _EVERY == 0


def _seconds_by_text(fetched: Fetched) -> dict[str, float]:
    """The longest audio that each of the batch's transcripts goes with."""
    cuts = fetched.cuts if fetched.cuts is not None else layouts.row_cuts(fetched.batch)
    seconds: dict[str, float] = {}
    for cut in cuts:
        for supervision in getattr(cut, "supervisions", ()):
            seconds[supervision.text] = max(supervision.duration, seconds.get(supervision.text, 0.0))
    return seconds


def _name(utterance: Utterance, fetched: Fetched) -> str:
    ids, texts = layouts.row_ids(fetched.batch), layouts.row_texts(fetched.batch)
    row = texts.index(list(utterance.texts)) if utterance.texts and list(utterance.texts) in texts else utterance.row
    if row is None or row >= len(ids):
        return "One"
    if ids[row] is None and fetched.cuts is not None:
        same = [cut.id for cut in fetched.cuts if [each.text for each in cut.supervisions] == texts[row]]
        ids[row] = same[0] if len(same) == 1 else None
    return "One" if ids[row] is None else f"Cut {one_line(ids[row], 100)}"


def unequal_data(counts: Sequence[int | None], most: int) -> Alarm | None:
    """`counts` has each rank's batches in the epoch. They were counted up to `most`."""
    known = [count for count in counts if count is not None]
    if len(known) < len(counts) or (share := 1 - min(known) * len(known) / max(1, sum(known))) < 0.02:
        return None
    listed = ", ".join(f"{'at least ' * (count >= most)}{count} on rank {rank}" for rank, count in enumerate(known))
    seen = (
        f"the ranks have unequal numbers of batches: {listed}. All stop with the shortest, "
        f"so {'at least ' * (max(known) >= most)}{share:.0%} of the epoch is lost"
    )
    advice = (
        "Their shards or filters seem to differ in size. Let one sampler deal out the batches, "
        "or use shards of equal length."
    )
    return Alarm("unequal_data", seen, advice, {"batches": known, "share": round(share, 3)})


def lost_data(page: Page, epoch: int) -> Alarm | None:
    if page.lost_share <= _MOST_LOST:
        return None
    seen = f"epoch {epoch} has lost {page.lost_share:.1%} of its good data: it {page}"
    return Alarm("data_lost", seen, "`safetrain report` has the causes, and what to do about each.")
