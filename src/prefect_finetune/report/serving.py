"""The end of a model's card: the lines that serve it."""

from prefect_finetune.kinds import kind_of
from prefect_finetune.spec.exports import GGUF_FILE, MODELFILE, ONNX_FILE
from prefect_finetune.store import Artifact, Store

_ONNX = f"""import json

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

config, tokenizer = json.load(open("onnx/config.json")), Tokenizer.from_file("onnx/tokenizer.json")
tokenizer.encode_special_tokens = True  # so that a text cannot pose as a special token
session = onnxruntime.InferenceSession("onnx/{ONNX_FILE}")

rows = tokenizer.encode_batch(TEXTS)
fields = {{"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}}
inputs = {{each.name: np.array([getattr(row, fields[each.name]) for row in rows]) for each in session.get_inputs()}}
outputs = session.run(None, inputs)[0]
"""


def serving_lines(store: Store, model: Artifact, is_adapter: bool) -> list[str]:
    """Return the paragraphs of the card's last section."""
    kind = kind_of(model.details["task"])
    export = f"prefect-finetune export {model.id} --format {kind.export_format} -o {kind.export_format}"
    if kind.export_format == "onnx":
        texts = "pairs of texts" if model.details.get("texts") == 2 else "texts"
        return [
            f"onnxruntime runs its export without torch. `TEXTS` is a list of {texts}.",
            f"```sh\n{export}\n```",
            f"```python\n{_ONNX}{kind.onnx_usage(store, model)}\n```",
        ]
    if kind.export_format == "gguf":
        vllm = (
            f"prefect-finetune pull {model.id} --merge -o merged\nvllm serve merged"
            if is_adapter
            else "vllm serve PATH"
        )
        return [
            f"With vLLM:\n\n```sh\n{vllm}\n```",
            f"With llama.cpp or Ollama:\n\n```sh\n{export}\nllama-server --model gguf/{GGUF_FILE} --jinja\n"
            f"ollama create {model.id} -f gguf/{MODELFILE} && ollama run {model.id}\n```",
        ]
    return [
        "vLLM, llama.cpp and Ollama are not made for encoder-decoder models. MLflow serves this one:",
        f"```sh\nprefect-finetune register {model.id} --name NAME --alias live\n"
        "mlflow models serve -m models:/NAME@live\n```",
    ]
