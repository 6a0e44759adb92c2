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

    def _answer(self, row: dict[str, Any]) -> dict[str, Any]:
        config = self.model.model.config
        texts = {name: "" if pd.isna(text) else text.strip() for name, text in row.items()}
        is_number = config.problem_type == "regression"
        if not any(texts.values()):
            return {"prediction": None} | ({} if is_number else {"confidence": None}) | {"reason": "no_text"}
        found = self.model([texts], top_k=None, truncation=True, function_to_apply="none")[0]
        logits = {each["label"]: each["score"] for each in found}
        names = [config.id2label[index] for index in range(len(logits))]
        values = np.array([logits[name] for name in names])
        if is_number:
            return {"prediction": values.item(), "reason": None}
        prediction = names[values.argmax()]
        confidence = 1 / np.exp(values - values.max()).sum()
        if config.problem_type == "multi_label_classification":
            chances = 1 / (1 + np.exp(-values))
            chosen = chances > getattr(config, "thresholds", 0.5)
            prediction = [names[index] for index in np.flatnonzero(chosen)]
            confidence = np.where(chosen, chances, 1 - chances).prod()
        if confidence < getattr(config, "min_confidence", 0):
            return {"prediction": None, "confidence": float(confidence), "reason": "low_confidence"}
        return {"prediction": prediction, "confidence": float(confidence), "reason": None}


mlflow.models.set_model(Model())
