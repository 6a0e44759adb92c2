"""What MLflow loads to serve a sequence-to-sequence model."""

from typing import Any

import mlflow
import pandas as pd


class Model(mlflow.pyfunc.PythonModel):  # type: ignore[misc]
    _skip_type_hint_validation = True  # the signature checks the input

    def load_context(self, context: Any) -> None:
        import torch
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

        self.tokenizer: Any = AutoTokenizer.from_pretrained(context.artifacts["model"], **context.model_config)
        self.model = AutoModelForSeq2SeqLM.from_pretrained(context.artifacts["model"], **context.model_config)
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        return pd.DataFrame([self._answer(row, **params or {}) for row in model_input.to_dict("records")])

    def _answer(self, row: dict[str, str], max_new_tokens: int = 256) -> dict[str, Any]:
        text = self.tokenizer.init_kwargs["source_prefix"] + row["text"]
        inputs = self.tokenizer(text, truncation=True, return_tensors="pt").to(self.model.device)
        written = self.model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
        return {"prediction": self.tokenizer.batch_decode(written, skip_special_tokens=True)[0].strip()}


mlflow.models.set_model(Model())
