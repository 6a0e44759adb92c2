"""A model's card. It may be published, so it names no path, no bucket and no row."""

from pathlib import PurePath

from huggingface_hub import EvalResult, ModelCardData

from prefect_finetune.formatting import bullets, describe_rows, filled, table
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.details import EvaluationSummary, describe, hub_commit
from prefect_finetune.report.result import summary_table
from prefect_finetune.store import Artifact, Store

CARD = "README.md"
_CHANGED = (
    "These weights were rounded to 16 bits after the model was scored, so its scores are not theirs. "
    "`prefect-finetune run evaluate -p model=PATH -p data=ROWS` scores them."
)


def _results(task: str, evaluations: list[EvaluationSummary], pipeline: str) -> list[EvalResult]:
    return [
        EvalResult(pipeline, task, f"{task} ({scores.dataset})", metric, value, dataset_split=split)
        for scores in evaluations
        for split, figures in scores.metrics.items()
        for metric, value in figures.items()
        if metric in scores.intervals.get(split, ()) and value is not None
    ]


def _scores(scores: EvaluationSummary) -> str:
    rows = summary_table(scores)
    remarks = scores.warnings | {check.capitalize(): text for check, text in scores.findings.items()}
    return f"On dataset {scores.dataset}:\n\n{table(rows)}\n\n{bullets(remarks)}".rstrip()


def _abstaining(min_confidence: float | None, target: float | None) -> str | None:
    if min_confidence is None:
        return None
    where = "That is min_confidence in config.json, which plain transformers does not apply"
    return f"Below a confidence of {min_confidence:.4f}, for an accuracy of {target:g}. {where}."


def model_card(store: Store, artifact: Artifact, merged: bool = False, keeps_scores: bool = True) -> str:
    model = artifact.as_model
    kind = kind_of(model.task)
    adapter = model.is_adapter and not merged
    commit = hub_commit(model.base_model)
    described = describe(store, artifact)
    dataset = described.dataset
    results = _results(model.task, described.scores, kind.pipeline) if keeps_scores else []
    header = ModelCardData(
        base_model=model.base_model_name if commit else None,
        library_name="peft" if adapter else kind.library,
        pipeline_tag=kind.pipeline,
        tags=["prefect-finetune"],
        model_name=artifact.id,
        eval_results=results or None,
    )
    facts = {
        "Base model": f"{model.base_model_name} at {commit}" if commit else PurePath(model.base_model_name).name,
        "Data": f"{model.task}, digest {dataset.id}" + (f": {describe_rows(dataset.rows)}" if dataset.rows else ""),
        "Labels": ", ".join((dataset.labels or ())[:100]),
        "Abstains": _abstaining(model.min_confidence, model.target_accuracy),
        "Training": f"{model.training.steps:,} steps on {model.training.hardware}",
        "Packages": ", ".join(f"{package} {version}" for package, version in model.packages.items()),
    }
    latest = {each.dataset: each for each in described.scores if each.metrics}
    scores = list(map(_scores, latest.values())) if keeps_scores else [_CHANGED]
    recipe = [{"parameter": name, "value": str(value)} for name, value in model.recipe.items() if value is not None]
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# Model {artifact.id}",
        f"{'A LoRA adapter' if adapter else 'A model'} fine-tuned with prefect-finetune.",
        bullets(filled(facts)),
        *(["## Scores", *scores] if scores else []),
        "## Recipe",
        table(recipe),
        "## Use",
        "`PATH` is this folder or repository.",
        f"```python\n{kind.adapter_usage(dataset.labels) if adapter else kind.usage()}\n```",
        "## Serve",
        *kind.serving_lines(store, artifact, adapter),
    ]
    return "\n\n".join(parts) + "\n"
