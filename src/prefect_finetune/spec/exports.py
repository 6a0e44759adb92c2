"""What an export is asked for, and what is kept about it."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.references import Figures, Record, Reference

ONNX_FILE, GGUF_FILE, MODELFILE = "model.onnx", "model.gguf", "Modelfile"
RUNTIMES = {"onnx": "onnxruntime", "gguf": "llama.cpp"}
_MAX_LOSS = {"onnx": 0.02, "gguf": 0.05}
_MAX_ROWS = {"onnx": 2000, "gguf": 32}

_AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Exporting(Group):
    format: Annotated[Literal["onnx", "gguf"], _AnyCase] | None = Field(
        None, description="Language models are exported as gguf and encoders as onnx. It follows from the model."
    )
    quantize: Annotated[Literal["none", "int8", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"], _AnyCase] = Field(
        "none", description="Store the weights in fewer bits: int8 for onnx, and one of the others for gguf."
    )
    max_loss: float | None = Field(
        None,
        ge=0,
        description="The export is refused if its main score is worse than the model's by more than this. "
        "The default is 0.02 for onnx, and 0.05 of the loss per token for gguf. For a regression, it is a share of "
        "the labels' standard deviation.",
    )
    max_eval_rows: int | None = Field(
        None,
        ge=1,
        description="The export is scored on at most this many held-out rows. The default is 2,000 for onnx, "
        "and 32 for gguf.",
    )

    @property
    def allowed_loss(self) -> float:
        return _MAX_LOSS[str(self.format)] if self.max_loss is None else self.max_loss

    @property
    def rows(self) -> int:
        return self.max_eval_rows or _MAX_ROWS[str(self.format)]


class Measured(Record):
    """A model or its export, in its own runtime."""

    scores: Figures
    bytes: int = 0
    speed: float
    """Rows a second for an encoder, and written tokens a second for a language model."""


class Exported(Record):
    """What the export job found."""

    original: Measured
    export: Measured
    rows_changed: int | None = None
    """As in `ExportScores`, where only the job can tell."""
    rows_with_tools: int = 0


class ExportScores(Record):
    split: str
    rows: int
    original: Measured
    export: Measured
    differences: dict[str, dict[str, Any]]
    """By metric, the main one first: the export's paired `difference` from the original, and its `interval`."""
    unit: float = 1
    """What `max_loss` is a share of: for a regression, the labels' standard deviation."""
    rows_changed: int
    """Rows with another decision in onnxruntime, an abstention included, or with another prompt in llama.cpp."""
    coverage: dict[str, float] | None = None
    """Of the `original` and the `export`, if the model abstains."""
    rows_with_tools: int = 0
    """Those of them that have tools, which llama.cpp writes out in its own way."""


class ExportRef(Reference):
    format: str
    quantize: str
    scores: ExportScores
