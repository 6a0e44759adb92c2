"""Which rows of a batch are most worth a person's time."""

from itertools import cycle

import numpy as np

from prefect_finetune.data.similarity import distances, sample, vectors_of
from prefect_finetune.lineage.batches import Batch, distinct_rows
from prefect_finetune.spec.references import plain_label

_RANDOM_SHARE = 0.2
_MOST_CANDIDATES = 20_000


def pick_rows(batch: Batch, labelled: Batch, count: int) -> dict[int, str]:
    """Return places in the batch, each with the reason why it was picked. No text that has a label is among them.

    The random rows come first, so that they are a fair sample. The others take turns, and each counts for less the
    more it is like one that has been picked.
    """
    known = set(map(plain_label, labelled.joined))
    folded = [(plain_label(text),) for text in batch.joined]
    places = [place for place in distinct_rows(folded) if folded[place][0] not in known]
    places = [places[each] for each in sample(len(places), _MOST_CANDIDATES)]
    if not places:
        return {}
    candidates = batch.only(places)
    vectors = vectors_of(candidates.joined)
    by_feature = vectors.T.tocsr()
    worth = {"novel": distances(vectors, labelled.joined)}
    if candidates.guesses:
        worth = {"unsure": 1 - candidates.guesses.confidences} | worth

    count = min(count, len(places))
    at_random = np.random.RandomState(1).permutation(len(places))[: round(_RANDOM_SHARE * count)].tolist()
    reasons = cycle(worth)
    picked: dict[int, str] = {}
    likeness = np.zeros(len(places))
    is_taken = np.zeros(len(places), bool)
    for turn in range(count):
        reason = "random" if turn < len(at_random) else next(reasons)
        if reason == "random":
            row = at_random[turn]
        else:
            row = int(np.where(is_taken, -1, worth[reason] * (1 - likeness)).argmax())
        picked[places[row]] = reason
        likeness = np.maximum(likeness, (vectors[[row]] @ by_feature).toarray()[0])
        is_taken[row] = True
    return dict(sorted(picked.items()))
