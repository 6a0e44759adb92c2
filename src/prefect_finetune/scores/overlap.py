"""How much of a reference a written text has: ROUGE-L, chrF and BLEU, for any script."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from prefect_finetune.scores.outcomes import Array, Outcomes

# Thai, Japanese and Chinese are written without spaces, so each of their characters is a word.
_UNSPACED = re.compile("([\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff])")
_CHRF_ORDERS = range(1, 7)


def words_of(text: str) -> list[str]:
    """The usual ROUGE package keeps only a to z and digits, and so scores Chinese as zero."""
    text = unicodedata.normalize("NFKC", text).casefold()
    kept = "".join(character if unicodedata.category(character)[0] in "LMN" else " " for character in text)
    return _UNSPACED.sub(r" \1 ", kept).split()


def rouge_l(answer: str, reference: str) -> float:
    """The F1 of the longest sequence of words that both hold in the same order."""
    given, wanted = words_of(answer), words_of(reference)
    if not given or not wanted:
        return float(answer.strip() == reference.strip())
    lengths = [0] * (len(wanted) + 1)
    for word in given:
        before = lengths.copy()
        for index, other in enumerate(wanted, start=1):
            lengths[index] = before[index - 1] + 1 if word == other else max(before[index], lengths[index - 1])
    return 2 * lengths[-1] / (len(given) + len(wanted))


def chrf_counts(reference: str, output: str) -> list[int]:
    """Return, for each length of character n-grams, the shared ones, the output's and the reference's."""
    texts = ["".join(text.split()) for text in (reference, output)]
    counts = []
    for order in _CHRF_ORDERS:
        wanted, given = (Counter(text[i : i + order] for i in range(len(text) - order + 1)) for text in texts)
        counts += [(wanted & given).total(), given.total() if wanted else 0, wanted.total()]
    return counts


def chrf(sums: Array) -> Array:
    """Return chrF from 0 to 100 for each line of summed counts, as sacreBLEU defines it by default."""
    shared, given, wanted = sums.reshape(len(sums), -1, 3).transpose(2, 0, 1)
    orders = ((given > 0) & (wanted > 0)).sum(axis=1).clip(min=1)
    precision, recall = ((shared / each.clip(min=1)).sum(axis=1) / orders for each in (given, wanted))
    return np.asarray(100 * 5 * precision * recall / (4 * precision + recall).clip(min=1e-12))


def best_chrf_counts(references: list[str], output: str) -> list[int]:
    """Return the counts of the reference that the output is closest to."""
    counts = [chrf_counts(reference, output) for reference in references]
    return counts[int(chrf(np.array(counts, dtype=float)).argmax())]


def bleu_counts(references: list[str], output: str) -> list[int]:
    """Return the shared word n-grams of each length, then the output's, and last the reference's length."""
    from sacrebleu import BLEU

    given, *wanted = (_UNSPACED.sub(r" \1 ", text) for text in (output, *references))
    found = BLEU(effective_order=True).sentence_score(given, wanted)
    return [*found.counts, *found.totals, found.ref_len]


def bleu(sums: Array) -> Array:
    """Return BLEU from 0 to 100 for each line of summed counts, as sacreBLEU defines it by default."""
    from sacrebleu import BLEU

    return np.array(
        [BLEU.compute_bleu(n[:4], n[4:8], n[4], n[8], "exp").score for n in sums.round().astype(int).tolist()]
    )


class NGrams(Outcomes):
    """A row's `guess` is its counts for chrF or BLEU, and its `truth` is its weight."""

    def terms(self, metric: str, models: Sequence[Self]) -> Array:
        return np.asarray(np.array(self.truth)[:, None] * self.guess, dtype=float)

    def value(self, metric: str, sums: Array) -> Array:
        return bleu(sums) if metric == "bleu" else chrf(sums)

    def row_scores(self, metric: str) -> Array:
        return self.value(metric, np.array(self.guess, dtype=float))

    def describe(self, value: Any) -> str:
        of_counts = chrf if len(value) == 3 * len(_CHRF_ORDERS) else bleu
        return f"{of_counts(np.array([value], dtype=float))[0]:.1f}"

    def label(self, row: int) -> None:
        return None
