"""Which rows a step sees and at what rate, as pure functions: no state to save, nothing that depends on ranks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from prefect_finetune.spec.parameters import Recipe

Indices = NDArray[np.int64]


@lru_cache(maxsize=2)  # a step may also take rows to replay
def _order(rows: int, seed: int, epoch: int) -> Indices:
    # RandomState, because NumPy promises that its stream never changes.
    return np.random.RandomState([seed, epoch]).permutation(rows)


def set_aside(prints: Indices, strata: Indices, count: int) -> Indices:
    """Choose about `count` rows by their content, evenly over the strata. Repeats of a row go with it.

    The first row of each stratum is never chosen, so every class is still learned.
    """
    _, first, inverse = np.unique(prints, return_index=True, return_inverse=True)
    ordered = np.argsort(strata[first], kind="stable")
    free = ordered[1:][np.diff(strata[first][ordered]) == 0]
    wanted = min(len(free), math.ceil(count * len(first) / len(prints)))
    return np.flatnonzero(np.isin(inverse, free[(2 * np.arange(wanted) + 1) * len(free) // max(1, 2 * wanted)]))


@dataclass(frozen=True)
class Schedule:
    """Steps count from 0 here: step `n` is taken when `n` are done."""

    recipe: Recipe
    rows: Indices
    """Those that are trained on."""
    steps_per_epoch: int
    steps: int
    warmup_steps: int

    @classmethod
    def of(cls, recipe: Recipe, rows: int, without: Indices | None = None) -> Self:
        trained = np.arange(rows) if without is None else np.delete(np.arange(rows), without)
        steps = recipe.steps(len(trained))
        warmup = steps // 10 if recipe.warmup_steps is None else recipe.warmup_steps
        return cls(recipe, trained, recipe.steps_per_epoch(len(trained)), steps, warmup)

    def step_at(self, share: float) -> int:
        return math.ceil(self.steps * share)

    def batch(self, step: int) -> Indices:
        """The global batch. An epoch's last one may be short."""
        epoch, position = divmod(step, self.steps_per_epoch)
        size = self.recipe.batch_size
        return self.rows[_order(len(self.rows), self.recipe.seed, epoch)[position * size :][:size]]

    def lr(self, step: int) -> float:
        """Linear up, and then as the scheduler says. It is never zero, so no step is wasted."""
        peak = self.recipe.lr
        left = self.steps - step
        span = self.steps - self.warmup_steps
        if step < self.warmup_steps:
            return peak * (step + 1) / self.warmup_steps
        if self.recipe.scheduler == "cosine":
            return peak * (1 - math.cos(math.pi * left / span)) / 2
        return peak if self.recipe.scheduler == "constant" else peak * left / span

    def dropout_seed(self, step: int, rank: int) -> int:
        return int(np.random.RandomState([self.recipe.seed, step, rank, 1]).randint(2**31))

    def sampling_seed(self, step: int) -> int:
        return int(np.random.RandomState([self.recipe.seed, step, 0, 2]).randint(2**31))

    def evaluates_after(self, done: int) -> bool:
        return done > 0 and (done % (self.recipe.eval_steps or self.steps_per_epoch) == 0 or done == self.steps)


def _longest_first(rows: Indices, lengths: Indices, groups: Indices | None) -> Iterator[tuple[int, bool]]:
    """Yield the rows, a group at a time, and whether each is the first of its group."""
    group = np.arange(len(rows)) if groups is None else np.unique(groups[rows], return_inverse=True)[1]
    longest = np.zeros(len(rows), np.int64)
    np.maximum.at(longest, group, lengths[rows])
    order = np.lexsort((group, -longest[group]))
    return zip(rows[order].tolist(), (np.diff(group[order], prepend=-1) != 0).tolist(), strict=True)


def split_batch(
    rows: Indices,
    lengths: Indices,
    ranks: int,
    token_budget: int,
    padded: bool = True,
    groups: Indices | None = None,
    one_length: bool = False,
) -> list[list[Indices]]:
    """Split rows into each rank's micro-batches, balanced by tokens. A rank may get none.

    A micro-batch stays within the budget, with its padding if it has any, unless one row alone exceeds it.
    Rows with the same number in `groups` follow each other on one rank. If they are padded, they must be equally long.
    With `one_length`, all rows of a micro-batch are equally long.
    """
    shares: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    filled = [0] * ranks
    for row, starts_group in _longest_first(rows, lengths, groups):
        if starts_group:
            rank = loads.index(min(loads))
        loads[rank] += max(1, int(lengths[row]))
        share = shares[rank]
        filled[rank] += int(lengths[share[-1][0] if padded and share else row])
        fits = share and filled[rank] <= token_budget
        if fits and (not one_length or lengths[row] == lengths[share[-1][0]]):
            share[-1].append(row)
        else:
            filled[rank] = int(lengths[row])
            share.append([row])
    return [[np.array(micro_batch, dtype=np.int64) for micro_batch in share] for share in shares]
