"""What MLflow loads to serve a classifier or a regressor."""

from typing import Any

import mlflow
import numpy as np
import pandas as pd


class Model(mlflow.pyfunc.PythonModel):  # type: ignore[misc]
    _skip_type_hint_validation = True  # the signature checks the input

    def load_context(self, context: Any) -> None:
        from transformers import pipeline

        self.model: Any = pipeline("text-classification", model=context.artifacts["model"], **context.model_config)

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        return pd.DataFrame([self._answer(row, **params or {}) for row in model_input.to_dict("records")])

    def _answer(self, row: dict[str, str]) -> dict[str, Any]:
        config = self.model.model.config
        found = self.model([row], top_k=None, truncation=True, function_to_apply="none")[0]
        logits = {each["label"]: each["score"] for each in found}
        names = [config.id2label[index] for index in range(len(logits))]
        values = np.array([logits[name] for name in names])
        if config.problem_type == "regression":
            return {"prediction": values.item()}
        if config.problem_type == "multi_label_classification":
            chosen = 1 / (1 + np.exp(-values)) >= getattr(config, "thresholds", 0.5)
            return {"prediction": [names[index] for index in np.flatnonzero(chosen)]}
        return {"prediction": names[values.argmax()], "confidence": float(1 / np.exp(values - values.max()).sum())}


mlflow.models.set_model(Model())
