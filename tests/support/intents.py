"""Made-up intents that a tiny model can learn: a colour among other words names the class."""

import random

import pandas as pd

from tests.support.samples import CUES, FILLERS

CLASSES = dict(zip(CUES, ["stop", "go", "wait"], strict=True))
RECIPE = {"max_steps": 60, "lr": 3e-3, "max_length": 32, "gpus": 0, "precision": "fp32"}


def intents(count, seed=0, classes=CLASSES, unclear=0.0):
    """A share of the rows is `unclear`: it has no colour, and so any label."""
    chance = random.Random(seed)
    rows = []
    for _ in range(count):
        cue, label = chance.choice(list(classes.items()))
        words = chance.choices(FILLERS, k=chance.randint(5, 9))
        if chance.random() >= unclear:
            words.insert(chance.randrange(len(words)), cue)
        rows.append({"text": " ".join(words), "label": label})
    return rows


def sheet(file, rows):
    pd.DataFrame(rows).to_csv(file, index=False)
    return str(file)
