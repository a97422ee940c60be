"""Finding text that does not come back from the tokenizer, because it became <unk> or a blank, or was dropped."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from safetrain.data.rules import BY_NAME, Rules
from safetrain.policy.alarms import Alarm
from safetrain.text import one_line

ENOUGH = 2000  # There is no need to look at more transcripts than this.
_FEWEST_DAMAGED = 3
_FEWEST_SEEN = 20
_SHARE_OF_CUTS = 0.1  # A tokenizer may leave out the rarest characters on purpose.
_SHARE_OF_CHARACTERS = 0.02


@dataclass
class LostText:
    """The counts over some transcripts."""

    cuts: int = 0
    damaged: int = 0
    characters: int = 0
    lost: Counter[str] = field(default_factory=Counter)
    example: str = ""

    def add(self, text: str, tokens: Sequence[int], rules: Rules) -> None:
        """Count the characters of `text` that its `tokens` do not spell.

        Letter case, spacing and Unicode's forms may change, since tokenizers normalize those on purpose.
        """
        if rules.spell is None:
            return
        returned = rules.spell([each for each in tokens if each not in (rules.unknown_token, rules.blank_token)])
        given = _characters(text)
        lost = given - _characters(returned)
        self.cuts += 1
        self.characters += given.total()
        if lost:
            self.damaged += 1
            self.lost += lost
            self.example = self.example or f'"{one_line(text, 80)}" comes back as "{one_line(returned, 80)}"'

    def __add__(self, other: "LostText") -> "LostText":
        return LostText(
            self.cuts + other.cuts,
            self.damaged + other.damaged,
            self.characters + other.characters,
            self.lost + other.lost,
            self.example or other.example,
        )

    def alarm(self) -> Alarm | None:
        if self.damaged < _FEWEST_DAMAGED or self.cuts < _FEWEST_SEEN:
            return None
        share = self.lost.total() / self.characters
        if self.damaged < _SHARE_OF_CUTS * self.cuts and share < _SHARE_OF_CHARACTERS:
            return None
        commonest = " ".join(character for character, _ in self.lost.most_common(8))
        seen = (
            f"{self.damaged} of {self.cuts} transcripts do not survive the tokenizer, which loses {share:.1%} of the "
            f"characters, most often {one_line(commonest)}. {self.example}"
        )
        return Alarm("lost_text", seen, f"The model cannot learn what is lost. {BY_NAME['unknown tokens'].remedy}")


def _characters(text: str) -> Counter[str]:
    normal = unicodedata.normalize("NFKC", text).casefold().replace("<unk>", "")
    return Counter(each for each in normal if not each.isspace() and each != "▁")
