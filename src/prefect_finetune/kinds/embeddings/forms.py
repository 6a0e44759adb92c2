"""The form of finetune/embeddings."""


# mypy: disable-error-code=misc

from pydantic import Field

from prefect_finetune.kinds.embeddings import SearchPrompts
from prefect_finetune.spec.fields import Names, Text
from prefect_finetune.spec.forms import SizedParameters
from prefect_finetune.spec.parameters import Model
from prefect_finetune.spec.reading import ExamplesSource


class EmbeddingsParameters(SearchPrompts, SizedParameters, ExamplesSource):
    """Teach an embedding model to find each query's documents, and compare it with its base and with BM25."""

    reads = "embeddings"
    model: Model = "sentence-transformers/all-MiniLM-L6-v2"
    batch_size: int = Field(
        64,
        ge=2,
        description="Each step learns from this many rows, over all GPUs together. A row's negatives are the other "
        "rows' documents.",
    )
    text_columns: Names | None = Field(
        None,
        min_length=1,
        description="Join these columns to make the query. They are detected from the file unless you set them.",
    )
    label_column: Text | None = Field(
        None,
        description="Read the positives and then any negatives from these columns, as in good,bad, or give a column "
        "of labels. They are detected from the file unless you set them.",
    )
