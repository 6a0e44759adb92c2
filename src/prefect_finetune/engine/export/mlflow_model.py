"""What MLflow loads to serve a registered model. It is copied into the registry, so it imports nothing of ours."""

import json
from typing import Any

import mlflow
import numpy as np
import pandas as pd
import torch
import transformers


class Model(mlflow.pyfunc.PythonModel):  # type: ignore[misc]
    _skip_type_hint_validation = True  # the signature checks the input, and MLflow would ask for hints at every load

    def load_context(self, context: Any) -> None:
        path, self.settings = context.artifacts["model"], context.model_config
        self.task, trust = self.settings["task"], {"trust_remote_code": self.settings["trust_remote_code"]}
        self.model: Any
        if self.task == "embeddings":
            from sentence_transformers import SentenceTransformer

            self.model = SentenceTransformer(path, **trust)
        elif self.task == "seq2seq":
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(path, **trust)
            self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(path, **trust)
            self.model.to("cuda" if torch.cuda.is_available() else "cpu")
        else:
            self.model = transformers.pipeline(self.settings["pipeline"], model=path, **trust)

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        answer = getattr(self, f"_{self.task}")
        return pd.DataFrame([answer(row, **params or {}) for row in model_input.to_dict("records")])

    def _classify(self, row: dict[str, str]) -> dict[str, Any]:
        config = self.model.model.config
        found = self.model([row], top_k=None, truncation=True, function_to_apply="none")[0]
        logits = {each["label"]: each["score"] for each in found}
        names = [config.id2label[index] for index in range(len(logits))]
        values = torch.tensor([logits[name] for name in names], dtype=torch.float64)
        if config.problem_type == "regression":
            return {"prediction": values.item()}
        if config.problem_type == "multi_label_classification":
            chosen = values.sigmoid().numpy() >= getattr(config, "thresholds", 0.5)
            return {"prediction": [names[index] for index in np.flatnonzero(chosen)]}
        return {"prediction": names[values.argmax()], "confidence": values.softmax(0).max().item()}

    def _tokens(self, row: dict[str, str]) -> dict[str, Any]:
        found = self.model(row["text"], aggregation_strategy="first", stride=self.model.tokenizer.model_max_length // 4)
        spans = [{"start": each["start"], "end": each["end"], "label": each["entity_group"]} for each in found]
        return {"prediction": json.dumps(spans)}

    def _embeddings(self, row: dict[str, str], embed_as: str = "document") -> dict[str, Any]:
        return {"prediction": self.model.encode(row["text"], prompt_name=embed_as).tolist()}

    def _seq2seq(self, row: dict[str, str], max_new_tokens: int = 256) -> dict[str, Any]:
        text = self.tokenizer.init_kwargs["source_prefix"] + row["text"]
        inputs = self.tokenizer(text, truncation=True, return_tensors="pt").to(self.model.device)
        written = self.model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
        return {"prediction": self.tokenizer.batch_decode(written, skip_special_tokens=True)[0].strip()}

    def _chat(self, row: dict[str, str], max_new_tokens: int = 256) -> dict[str, Any]:
        options = {"max_new_tokens": max_new_tokens, "do_sample": False, "repetition_penalty": 1.0}
        (found,) = self.model([{"role": "user", "content": row["prompt"]}], **options)
        return {"prediction": found["generated_text"][-1]["content"]}


mlflow.models.set_model(Model())
