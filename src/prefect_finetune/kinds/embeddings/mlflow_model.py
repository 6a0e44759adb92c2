"""What MLflow loads to serve an embedding model."""

from typing import Any

import mlflow
import pandas as pd


class Model(mlflow.pyfunc.PythonModel):  # type: ignore[misc]
    _skip_type_hint_validation = True  # the signature checks the input

    def load_context(self, context: Any) -> None:
        from sentence_transformers import SentenceTransformer

        self.model = SentenceTransformer(context.artifacts["model"], **context.model_config)

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        return pd.DataFrame([self._answer(row, **params or {}) for row in model_input.to_dict("records")])

    def _answer(self, row: dict[str, str], embed_as: str = "document") -> dict[str, Any]:
        return {"prediction": self.model.encode(row["text"], prompt_name=embed_as).tolist()}


mlflow.models.set_model(Model())
