"""Cache keys: a hash of a stage's version, its recipe and the ids of its inputs.

A key never holds a path, a time, a run id or a compute setting. Unset values are left out, so a new
optional parameter leaves existing keys alone.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from prefect_finetune.spec.exports import Exporting
from prefect_finetune.spec.extras import NO_EXTRAS, Extras
from prefect_finetune.spec.jobs import Key
from prefect_finetune.spec.parameters import Predicting, Prompting, Recipe, Sampling, Scoring
from prefect_finetune.spec.references import ModelSource

# Raise a stage's version when the same inputs come to give a different result. Where only some trained models are
# wrong, `store/index.py` names those instead, so that the others and all checkpoints stay in use.
VERSIONS = {
    "download": 3,
    "stage": 1,
    "merge": 2,
    "check": 8,
    "tokenise": 3,
    "reference": 1,
    "pause": 2,
    "folds": 1,
    "fold": 1,
    "fine-tune": 1,
    "evaluate": 2,
    "predict": 2,
    "export": 3,
    "selftest": 1,
}
# The same for what is worked out from an artifact and kept beside it, by the first word of its name.
NOTE_VERSIONS = {
    "drift": 1,
    "english": 1,
    "exhibits": 3,
    "intervals": 2,
    "leads": 1,
    "leak": 2,
    "metric": 3,
    "probe": 1,
    "rivals": 1,
    "suspects": 2,
    "tfidf": 1,
}
_SAME_AS_UNSET = [
    ("scheduler", "linear"),
    ("optimizer", "adamw"),
    ("keep", "last"),
    ("label_smoothing", 0),
    ("head", "random"),
]


def digest(value: Any) -> str:
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(canonical.encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _key(stage: str, **inputs: Any) -> Key:
    inputs = {name: value for name, value in inputs.items() if value is not None}
    return Key(stage=stage, digest=digest([stage, VERSIONS[stage], inputs])[:32], inputs=inputs)


def download_key(task: str, content: str, sampling: Sampling, **options: Any) -> Key:
    return _key("download", task=task, data=content, **sampling.model_dump(), **options)


def tokens_key(dataset_id: str, tokenizer: str, max_length: int) -> Key:
    return _key("tokenise", dataset=dataset_id, tokenizer=tokenizer, max_length=max_length)


def reference_key(tokens: Key, model: ModelSource, split: str, **arithmetic: Any) -> Key:
    return _key("reference", tokens=tokens.digest, **stage_key(model).inputs, split=split, **arithmetic)


def stage_key(model: ModelSource, modules: bool = False) -> Key:
    return _key(
        "stage", model=model.version, trust_remote_code=model.trust_remote_code or None, modules=modules or None
    )


def merge_key(model: ModelSource) -> Key:
    return _key("merge", **stage_key(model).inputs)


def _adapter(recipe: Recipe) -> dict[str, Any]:
    return {
        "lora_rank": recipe.lora_rank or None,
        "lora_alpha": recipe.alpha or None,
        "lora_dropout": recipe.lora_dropout or None,
        "lora_targets": sorted(set(recipe.lora_targets or ())) or None,
        "quantize": None if recipe.quantize == "none" else recipe.quantize,
    }


def finetune_key(dataset_id: str, model: ModelSource, recipe: Recipe, extras: Extras = NO_EXTRAS) -> Key:
    values = recipe.model_dump(exclude=recipe.idle | ({"epochs"} if recipe.max_steps else set())) | _adapter(recipe)
    if recipe.keeps_best:
        values["keep"] = "best"
    values = {name: value for name, value in values.items() if (name, value) not in _SAME_AS_UNSET}
    return _key("fine-tune", dataset=dataset_id, **stage_key(model).inputs, **values, **extras.identity)


def folds_key(dataset_id: str) -> Key:
    return _key("folds", dataset=dataset_id)


def fold_key(training: Key, fold: int) -> Key:
    return _key("fold", **training.inputs, training=training.digest, fold=fold)


def evaluate_key(
    dataset_id: str, model: ModelSource, scoring: Scoring, lacks_labels: bool = False, extras: Extras = NO_EXTRAS
) -> Key:
    values = scoring.model_dump(exclude_defaults=True) | {"max_length": scoring.max_length or model.max_length}
    values |= extras.identity
    return _key("evaluate", dataset=dataset_id, **stage_key(model).inputs, **values, lacks_labels=lacks_labels or None)


def predict_key(dataset_id: str, model: ModelSource, predicting: Predicting) -> Key:
    values = predicting.model_dump(exclude=None if predicting.temperature else {"seed"})
    return _key("predict", dataset=dataset_id, **stage_key(model).inputs, **values)


def export_key(model: ModelSource, exporting: Exporting, dataset_id: str | None = None) -> Key:
    """`max_loss` is no part of it, and is applied to a cached export's scores too."""
    values = exporting.model_dump(include={"format", "quantize"})
    return _key("export", **stage_key(model).inputs, **values, rows=exporting.rows, dataset=dataset_id)


def check_path(
    dataset_id: str, model: ModelSource, options: Recipe | Scoring | Predicting, extras: Extras = NO_EXTRAS
) -> str:
    """Where the store keeps what a check has found."""
    values = options.model_dump(
        include={"max_length", "model_labels", "dropout", "top_k", "min_confidence", *Prompting.model_fields}
    )
    if options.precision == "fp16":  # which some models are refused
        values["fp16"] = True
    if isinstance(options, Recipe):
        values |= _adapter(options) | {"precision": options.as_traced().precision}
        values |= options.model_dump(include={"samples", "max_new_tokens"})
    values |= extras.identity
    key = _key("check", dataset=dataset_id, **stage_key(model).inputs, **values, options=type(options).__name__)
    return f"checks/{key.digest}.json"


def size_path(task: str, model: ModelSource) -> str:
    """Where the store keeps a model's size."""
    return f"checks/{_key('check', **stage_key(model).inputs, size_for=task).digest}.json"


def pause_key(key: Key, share: float) -> Key:
    return _key("pause", training=key.digest, share=share)


def pause_path(key: Key, share: float) -> str:
    """Where the store keeps a run's scores after this share of its steps."""
    return f"pauses/{pause_key(key, share).digest}.json"


def selftest_key(run_id: str | None) -> Key:
    """A self-test is never cached, so its key is its run's."""
    return _key("selftest", run=run_id)


def candidates(key: Key, rehearsal: bool) -> list[Key]:
    """The keys that may serve a run, its own first. Real work serves a rehearsal, never the reverse."""
    return [_key(key.stage, **key.inputs, rehearsal=True), key] if rehearsal else [key]
