"""The form of finetune/seq2seq."""


# mypy: disable-error-code=misc

from pydantic import Field

from prefect_finetune.kinds.seq2seq import Prefixing
from prefect_finetune.spec.fields import Names, Text
from prefect_finetune.spec.forms import SizedParameters
from prefect_finetune.spec.parameters import Model
from prefect_finetune.spec.reading import ExamplesSource


class Seq2SeqParameters(Prefixing, SizedParameters, ExamplesSource):
    """Teach an encoder-decoder model, such as T5 or BART, to summarise, translate or rewrite a text."""

    reads = "seq2seq"
    model: Model = "google/flan-t5-small"
    max_length: int | None = Field(
        None,
        ge=4,
        description="Cut sources and targets to this many tokens each. By default, they stay whole if they can.",
    )
    max_new_tokens: int | None = Field(
        None,
        ge=1,
        description="A scored output ends after this many tokens. The default is the longest target, or 128.",
    )
    text_columns: Names | None = Field(
        None,
        min_length=1,
        description="Join these columns to make the source. They are detected from the file unless you set them.",
    )
    label_column: Text | None = Field(
        None, description="Read the targets from this column. It is detected from the file unless you set it."
    )
