"""The scores of written targets."""

from collections import defaultdict

from prefect_finetune.scores.outcomes import Outcomes, Outputs, WeightedMean
from prefect_finetune.scores.overlap import NGrams, best_chrf_counts, bleu_counts, rouge_l

OF_TEXTS = ("rouge_l", "chrf", "bleu")


def outcomes_of(written: Outputs, metric: str, by_source: bool = False) -> Outcomes:
    """With `by_source`, the rows of one source are its references, and together they weigh as much as one row."""
    keys = written.texts if by_source else range(len(written.rows))
    references = defaultdict[object, list[str]](list)
    for key, target in zip(keys, written.truth, strict=True):
        references[key].append(target)
    pairs = [(references[key], output) for key, output in zip(keys, written.guess, strict=True)]
    weights = [1 / len(wanted) for wanted, _ in pairs]
    if metric == "rouge_l":
        scores = [max(rouge_l(output, each) for each in wanted) for wanted, output in pairs]
        return WeightedMean(written.rows, written.texts, weights, scores)
    count = bleu_counts if metric == "bleu" else best_chrf_counts
    return NGrams(written.rows, written.texts, weights, [count(wanted, output) for wanted, output in pairs])
