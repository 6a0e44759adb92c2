"""What people call their columns, and what the cells under those names look like."""

import re
import unicodedata
from typing import Any

from prefect_finetune.spec.reading import Reading

# Each is a plain name: lower case, with only letters and digits.
SURE_TEXT = {"text", "sentence"}
LIKELY_TEXT = {
    *("abstract", "article", "body", "comment", "commenttext", "complaint", "content", "description", "document"),
    *("email", "feedback", "headline", "input", "message", "phrase", "post", "query", "question", "review"),
    *("reviewtext", "sms", "subject", "texte", "texto", "texts", "ticket", "title", "tweet", "utterance"),
}
PAIRS = [
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question")),
    *((f"{stem}a", f"{stem}b") for stem in ("sentence", "text")),
    *[("text", "textpair"), ("premise", "hypothesis"), ("question", "sentence"), ("1string", "2string")],
]
SURE_LABEL = ["label", "labels", "goldlabel", "target", "class"]
SCORES = {"score", "similarity", "similarityscore", "relatedness", "price", "value", "amount", "rating"}
LIKELY_LABEL = SCORES | {
    *("categories", "category", "emotion", "intent", "isduplicate", "polarity", "quality", "sentiment", "stars"),
    *("tag", "tags", "topic", "topics", "y"),
}
LABEL_ENDINGS = ("label", "class", "category", "sentiment", "intent")
TEXT_NAMES = SURE_TEXT | LIKELY_TEXT | {name for pair in PAIRS for name in pair}
CHAT_NAMES = {"messages", "conversations", "instruction", "prompt", "response", "completion"}
LABEL_NAMES = {*SURE_LABEL, *LIKELY_LABEL}
# In order of preference.
TOKEN_NAMES = ("tokens", "words", "token", "word", "form", "text", "sentence")
TAG_NAMES = ("nertags", "nertag", "ner", "tags", "tag", "labels", "label", "bio", "iob", "upos", "postags", "pos")

REVIEW_COLUMNS = ("suggestion", "confidence", "picked_as", "input_row")
LABELLED_BY = "labelled_by"
"""review/rows and label/rows write these beside a text and its label."""

JUDGEMENTS = {
    *("accepted", "approved", "correct", "grade", "helpful", "iscorrect", "ismatch", "isrelevant", "isselected"),
    *("judgement", "judgment", "match", "rating", "rel", "relevance", "relevant", "score", "thumbs", "verdict"),
}
YES = {"1", "1.0", "true", "yes", "y"}
NO = {"0", "0.0", "false", "no", "n"}

TAG = re.compile(r"[Oo]|[BIESLU]|[BIESLUMbieslum][-_]\S.*?|\S+[-_][BIESLU]")
"""Of a token, in IOB and its relatives: with its place before its type, after it, or alone."""

_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?")
_IDENTIFIER = re.compile(
    r"(?i:(^|[^a-z])(id|idx|index|uuid|guid|date|time|timestamp|created|updated|at)$"
    r"|^(#|no\.?|nr\.?|row|unnamed: ?\d+|__index.*)$)|[a-z]I[dD]$"
)


_ID = re.compile(r"[A-Za-z_:#-]{0,12}\d[\w:./#-]*|[0-9a-fA-F-]{16,}", re.ASCII)


def plain(name: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def are_tags(values: list[str]) -> bool:
    """Lone letters could be classes too, so without a tag such as B-PER nearly all values must be tags."""
    tags = list(filter(TAG.fullmatch, values))
    share = 0.5 if any(tag.startswith("B-") for tag in tags) else 0.9
    return len(tags) > share * len(values) and len(set(tags)) > 1 and not {"O", "o"}.isdisjoint(tags)


def are_ids(values: list[str]) -> bool:
    return sum(bool(_ID.fullmatch(value)) for value in values) > 0.9 * len(values)


def known_names(cells: list[str], options: Reading) -> int:
    """Count whether a row names a text column, and whether it names a label column."""
    names = {plain(cell) for cell in cells if len(cell) < 200 and not is_number(cell)} - {""}
    given = options.text_columns or []
    texts = TEXT_NAMES | CHAT_NAMES | {plain(name) for name in [*given, " ".join(given)]}
    return bool(names & texts) + bool(names & (LABEL_NAMES | {plain(options.label_column or "")}))


def names_an_identifier(name: str) -> bool:
    """Or a date."""
    return bool(_IDENTIFIER.search(name.strip())) and not plain(name).startswith(("label", "class", "category"))


def words(cell: str) -> float:
    """Roughly, for scripts without spaces too."""
    wide = sum(unicodedata.east_asian_width(character) == "W" for character in cell[:200])
    return len(cell[:2000].split()) + wide / 2


def class_names(features: dict[str, Any]) -> dict[str, list[str]]:
    """Return the names of each column's class numbers, from the features of a `datasets` dataset as plain values."""
    found = {}
    for column, feature in features.items():
        while isinstance(feature, list | dict) and feature and "names" not in feature:
            feature = feature[0] if isinstance(feature, list) else feature.get("feature")
        if isinstance(feature, dict) and feature.get("names"):
            found[column] = list(map(str, feature["names"]))
    return found
