"""What kinds share in serving a model: the lines that run an ONNX export, and the terms of MLflow."""

from dataclasses import dataclass, field
from pathlib import Path

from prefect_finetune.spec.exports import ONNX_FILE
from prefect_finetune.store import Artifact

_ONNX = f"""import json

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

config, tokenizer = json.load(open("onnx/config.json")), Tokenizer.from_file("onnx/tokenizer.json")
tokenizer.encode_special_tokens = True  # so that a text cannot pose as a special token
tokenizer.no_padding()
session = onnxruntime.InferenceSession("onnx/{ONNX_FILE}")

PREPARING
fields = {{"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}}
outputs = []
for row in rows:  # one at a time, since int8 and models that read padding let a row's neighbours change its output
    inputs = {{each.name: np.array([getattr(row, fields[each.name])]) for each in session.get_inputs()}}
    outputs.append(session.run(NAMES, inputs)[0][0])
"""


@dataclass(frozen=True)
class MlflowModel:
    script: Path
    """It is copied into the registry, so it imports nothing of ours. Registering runs it, but loads no model."""
    outputs: dict[str, type] = field(default_factory=lambda: {"prediction": str})
    """Each column's type: str, float, or a list of either."""
    defaults: dict[str, int | str] = field(default_factory=dict)
    """Of the parameters that a request may set."""
    requirements: tuple[str, ...] = ()
    """Besides torch, transformers and pandas."""


def export_command(model: Artifact, format: str) -> str:
    return f"prefect-finetune export {model.id} --format {format} -o {format}"


def onnx_lines(model: Artifact, reading_outputs: str, output: str | None = None, strips: bool = False) -> list[str]:
    """`reading_outputs` is Python that turns `outputs`, one for each of the tokenizer's `rows`, into `predictions`.

    `output` names the graph's output to take, if that is not its first. With `strips`, `texts` have no outer spaces.
    """
    names = f'["{output}"]' if output else "None"
    is_pair = model.as_model.texts == 2
    texts = "pairs of texts" if is_pair else "texts"
    preparing = "rows = tokenizer.encode_batch(TEXTS)"
    if strips:
        stripped = "(first.strip(), second.strip()) for first, second" if is_pair else "text.strip() for text"
        preparing = f"texts = [{stripped} in TEXTS]\nrows = tokenizer.encode_batch(texts)"
    start = _ONNX.replace("PREPARING", preparing).replace("NAMES", names)
    return [
        f"onnxruntime runs its export without torch. `TEXTS` is a list of {texts}.",
        f"```sh\n{export_command(model, 'onnx')}\n```",
        f"```python\n{start}{reading_outputs}\n```",
    ]
