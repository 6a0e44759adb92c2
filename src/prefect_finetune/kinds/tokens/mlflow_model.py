"""What MLflow loads to serve an entity tagger."""

import json
from typing import Any

import mlflow
import pandas as pd


class Model(mlflow.pyfunc.PythonModel):  # type: ignore[misc]
    _skip_type_hint_validation = True  # the signature checks the input

    def load_context(self, context: Any) -> None:
        from transformers import pipeline

        self.model: Any = pipeline("token-classification", model=context.artifacts["model"], **context.model_config)

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        return pd.DataFrame([self._answer(row, **params or {}) for row in model_input.to_dict("records")])

    def _answer(self, row: dict[str, str]) -> dict[str, Any]:
        found = self.model(row["text"], aggregation_strategy="first", stride=self.model.tokenizer.model_max_length // 4)
        spans = [{"start": each["start"], "end": each["end"], "label": each["entity_group"]} for each in found]
        return {"prediction": json.dumps(spans)}


mlflow.models.set_model(Model())
