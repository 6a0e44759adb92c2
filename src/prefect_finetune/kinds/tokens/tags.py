"""Words, their tags, and the entities that those spell."""

from collections.abc import Collection, Iterator, Sequence

import regex

Tag = tuple[str, str]
"""Its place in an entity, as one of B, I, E, S and O, and the entity's type."""
Entity = tuple[int, int, str]
"""Its start, its end and its type."""
OUTSIDE: Tag = ("O", "")

_PREFIXED = regex.compile(r"([BIESLUM])[-_](.+)", regex.IGNORECASE)
_SUFFIXED = regex.compile(r"(?:(.+)[-_])?([BIESLU])")
_UNNAMED = "ENTITY"
"""The type of entities whose tags give only their place."""
_PLACES = {"L": "E", "U": "S", "M": "I"}
_UNSPACED = "".join(
    rf"\p{{{name}}}" for name in ["Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar"]
)
_WORDS = {
    "tokens": regex.compile("[^ ]+"),
    "text": regex.compile(rf"(?V1)[\p{{L}}--[{_UNSPACED}]][[\p{{L}}\p{{M}}]--[{_UNSPACED}]]*|\p{{N}}+|(?!\s)\X"),
}
_INSIDE_A_WORD = regex.compile(rf"(?V1)(?<=[\p{{L}}--[{_UNSPACED}]])[\p{{L}}--[{_UNSPACED}]]|(?<=\d)\d")


def words_in(text: str, column: str) -> list[tuple[int, int]]:
    """Return the spans at whose edges an entity can start and end. In the column `tokens`, the user has set them."""
    return [match.span() for match in _WORDS[column].finditer(text)]


def cuts_a_word(text: str, offset: int) -> bool:
    return bool(_INSIDE_A_WORD.match(text, offset))


def has_prefix(name: str) -> bool:
    return bool(_PREFIXED.fullmatch(name))


def are_suffixed(names: Collection[str]) -> bool:
    """Whether these tags have their place after their type, as in CITY-B, or have no type."""
    marked = [name for name in names if name.upper() != "O"]
    places = [match[2] for match in map(_SUFFIXED.fullmatch, marked) if match]
    return "B" in places and len(places) > max(len(marked) / 2, sum(map(has_prefix, marked)))


def as_prefixed(name: str) -> str:
    match = _SUFFIXED.fullmatch(name)
    return f"{match[2]}-{match[1] or _UNNAMED}" if match else name


def parse_tag(name: str, in_runs: bool) -> Tag:
    """Tags without a prefix make one entity of each run, or else of each word, as parts of speech do."""
    if match := _PREFIXED.fullmatch(name):
        return _PLACES.get(match[1].upper(), match[1].upper()), match[2]
    return OUTSIDE if name.upper() == "O" else ("I" if in_runs else "S", name)


def entities_of(tags: Sequence[Tag], words: Sequence[Sequence[int]]) -> Iterator[Entity]:
    """Read IOB1, IOB2 and BIOES alike, as conlleval and seqeval do."""
    start = 0
    place, label = OUTSIDE
    for index, (next_place, next_label) in enumerate([*tags, OUTSIDE]):
        if place in "ES" or next_place in "BS" or next_label != label:
            if label:
                yield words[start][0], words[index - 1][1], label
            start = index
        place = next_place
        label = next_label
