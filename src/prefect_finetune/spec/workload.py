"""The size of a job, as the engine measures it and as plans need it."""

from collections.abc import Sequence
from typing import Self

from pydantic import Field

from prefect_finetune.spec.references import DatasetInfo, Record


class Shape(Record):
    """A network's dimensions, as far as memory depends on them."""

    layers: int
    hidden: int
    vocabulary: int
    """Logits for each answer token; 0 in a classifier."""
    layer_parameters: int
    linear_parameters: int
    head_parameters: int
    tower_parameters: int = 0
    """Of the parts for images or sound, which are never trained."""
    largest_tensor: int
    activations: int
    """Values that enter and leave the linear layers, for each token."""
    cache: int
    """Keys and values for each token."""
    heads: int = 0
    """Of attention, over all layers."""
    dropout_heads: int
    """Those whose weights go through dropout."""
    adapted_inputs: int
    adapted_outputs: int
    can_checkpoint: bool = True
    has_separate_experts: bool = False


class Trace(Record):
    """The memory of a training step on fake tensors, for a micro-batch of one row and for a full one."""

    width: int
    """Bytes for each value."""
    padded: bool
    tokens: tuple[int, int]
    peaks: tuple[int, int]
    """Bytes, besides the weights, their casts and their gradients."""
    checkpointed_peaks: tuple[int, int]

    def at(self, tokens: int, sizes: Sequence[float]) -> float:
        """Return a size for this many tokens, on the line through its two traced values."""
        few, many = self.tokens
        low, high = sizes
        return low + (high - low) * (tokens - few) / max(1, many - few)

    def peak(self, tokens: int, checkpointed: bool) -> float:
        return self.at(tokens, self.checkpointed_peaks if checkpointed else self.peaks)


class Workload(Record):
    """The sizes that decide how much time and memory a model needs on a dataset."""

    parameters: int
    active_parameters: int
    """Those that take part in every token's arithmetic: all but the embeddings."""
    tokens_per_row: float
    max_length: int
    cut: dict[str, int]
    """Rows per split that are longer than that."""
    left_out: dict[str, int] = Field(default_factory=dict)
    """Rows per split with no room for any answer."""
    windows: dict[str, int] = Field(default_factory=dict)
    """Per split, those that follow a document's first."""
    written_per_row: int = 0
    """The most tokens that the model samples for a row of a step."""
    teacher_parameters: int = 0
    longest_row: int = 0
    row_deviation: float = 0
    held_out_tokens: int = 0
    """The most that the rows to score could fill, with padding. 0: not known."""
    answer_share: float = 0
    """Of all tokens."""
    quantized: bool = False
    """Whether the model's own files are."""
    takes_fp16: bool = True
    """Whether precision=auto may choose it."""
    concerns: dict[str, str] = Field(default_factory=dict)
    """What the plan should warn of in this model and these rows, by the name of the check."""
    shape: Shape | None = None
    trace: Trace | None = Field(None, exclude=True)
    """It is no part of a plan's JSON."""
    untraced_because: str | None = None

    def rows(self, info: DatasetInfo, split: str) -> int:
        return info.splits[split].rows - self.left_out.get(split, 0) + self.windows.get(split, 0)

    def with_samples(self, samples: int, new_tokens: int) -> Self:
        """Return the sizes once each row is a prompt with so many answers."""
        length = self.tokens_per_row + new_tokens
        sizes = {
            "tokens_per_row": samples * length,
            "row_deviation": samples * self.row_deviation,
            "longest_row": self.longest_row + new_tokens,
            "answer_share": round(new_tokens / length, 3),
            "written_per_row": samples * new_tokens,
            "held_out_tokens": 0,
        }
        return self.model_copy(update=sizes)

    def with_replay(self, replayed: Self, ratio: float) -> Self:
        """Return the sizes once each row brings `ratio` rows of another dataset into its step."""
        sizes = {
            "tokens_per_row": round(self.tokens_per_row + ratio * replayed.tokens_per_row, 1),
            "row_deviation": max(self.row_deviation, replayed.row_deviation),
            "longest_row": max(self.longest_row, replayed.longest_row),
            "answer_share": max(self.answer_share, replayed.answer_share),
        }
        return self.model_copy(update=sizes)
