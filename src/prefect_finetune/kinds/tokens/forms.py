"""The form of finetune/tokens."""


# mypy: disable-error-code=misc

from pydantic import Field

from prefect_finetune.kinds.tokens import TagNames
from prefect_finetune.spec.fields import Names, Text
from prefect_finetune.spec.forms import SizedParameters
from prefect_finetune.spec.reading import ExamplesSource


class TokensParameters(SizedParameters, TagNames, ExamplesSource):
    """Teach a model to mark entities in a text, from tagged tokens or from character spans."""

    reads = "tokens"
    max_length: int | None = Field(
        None,
        ge=4,
        description="A longer text is read in overlapping windows of this size. By default, it follows from the data.",
    )
    text_columns: Names | None = Field(
        None,
        min_length=1,
        description="Read the tokens or the text from this column. It is detected from the file unless you set it.",
    )
    label_column: Text | None = Field(
        None, description="Read the tags or the spans from this column. It is detected from the file unless you set it."
    )
