"""What MLflow loads to serve a language model."""

from typing import Any

import mlflow
import pandas as pd


class Model(mlflow.pyfunc.PythonModel):  # type: ignore[misc]
    _skip_type_hint_validation = True  # the signature checks the input

    def load_context(self, context: Any) -> None:
        from transformers import pipeline

        self.model: Any = pipeline("text-generation", model=context.artifacts["model"], **context.model_config)

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        return pd.DataFrame([self._answer(row, **params or {}) for row in model_input.to_dict("records")])

    def _answer(self, row: dict[str, str], max_new_tokens: int = 256) -> dict[str, Any]:
        options = {"max_new_tokens": max_new_tokens, "do_sample": False, "repetition_penalty": 1.0}
        (found,) = self.model([{"role": "user", "content": row["prompt"]}], **options)
        return {"prediction": found["generated_text"][-1]["content"]}


mlflow.models.set_model(Model())
