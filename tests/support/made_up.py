"""Made-up texts from word lists, and the ways in which people copy them."""

import csv
import random

_WHO = ["baker", "pilot", "nurse", "judge", "farmer", "singer", "tailor", "driver", "doctor", "painter", "sailor"]
_WHO += ["teacher", "writer", "guard", "miner", "dancer", "hunter", "lawyer", "priest", "banker"]
_DID = ["sold", "lost", "found", "painted", "broke", "carried", "washed", "bought", "dropped", "opened", "repaired"]
_DID += ["borrowed", "moved", "hid", "weighed", "wrapped", "counted", "burned", "lifted", "ordered"]
_WHAT = ["drum", "rope", "boat", "book", "coat", "door", "cake", "ring", "tent", "vase", "sofa", "bell", "fence"]
_WHAT += ["wheel", "piano", "flag", "stove", "knife", "brush", "map"]
_WHERE = ["harbor", "market", "school", "bridge", "castle", "garden", "station", "forest", "museum", "valley", "tower"]
_WHERE += ["church", "island", "airport", "library", "beach", "factory", "hotel", "prison", "theater"]
COLOURS = ["red", "green", "blue", "black"]
TOPICS = {
    "money": ["price", "fee", "tax", "loan"],
    "health": ["fever", "cough", "pain", "wound"],
    "travel": ["flight", "ticket", "train", "visa"],
    "sport": ["match", "goal", "race", "team"],
}


def sentence(chance):
    who, did, what, where = (chance.sample(each, 2) for each in (_WHO, _DID, _WHAT, _WHERE))
    return f"a {who[0]} {did[0]} one {what[0]} near the {where[0]} while some {who[1]} {did[1]} his {what[1]}"


def sentences(count, seed=0):
    chance = random.Random(seed)
    return [sentence(chance) for _ in range(count)]


def short(chance):
    """One of 8,000, so that many differ in one word."""
    return f"{chance.choice(_WHO)} with {chance.choice(_WHAT)} at {chance.choice(_WHERE)}"


def at_random(count, seed=0):
    """Rows whose labels say nothing, so that the true accuracy is a quarter."""
    chance = random.Random(seed)
    return [(sentence(chance), chance.choice(COLOURS)) for _ in range(count)]


def on_topics(count, seed=0):
    """Rows whose labels follow from one word."""
    chance = random.Random(seed)
    topics = chance.choices(list(TOPICS), k=count)
    return [(f"the {chance.choice(TOPICS[topic])} of a {short(chance)}", topic) for topic in topics]


def _with_another_word(text, chance):
    words = text.split()
    words[chance.randrange(len(words))] = chance.choice(_WHAT)
    return " ".join(words)


VARIATIONS = {
    "copy": lambda text, chance: text,
    "case": lambda text, chance: chance.choice([str.upper, str.title])(text),
    "punctuation": lambda text, chance: text.replace(" while", ", while") + chance.choice(["!", "...", " ?"]),
    "reply": lambda text, chance: chance.choice(["Re: ", "Fwd: ", "RE: FW: ", "AW: "]) + text,
    "id": lambda text, chance: f"[#{chance.randrange(10**6)}] {text}",
    "reference": lambda text, chance: f"{text} (ticket {chance.getrandbits(32):08x}-1, 2026-03-14 09:30)",
    "word": _with_another_word,
    "signature": lambda text, chance: f"{text} sent from my phone",
}


def save_csv(file, rows, header=("text", "label")):
    with file.open("w", newline="") as opened:
        csv.writer(opened).writerows([header, *rows])
    return str(file)
