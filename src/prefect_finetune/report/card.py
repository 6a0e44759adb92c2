"""A model's card. It may be published, so it names no path, no bucket and no row."""

from pathlib import PurePath
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from prefect_finetune.formatting import bullets, table
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.details import describe_artifact, hub_commit
from prefect_finetune.report.result import score_table
from prefect_finetune.report.serving import serving_lines
from prefect_finetune.store import Artifact, Store

CARD = "README.md"
_CHANGED = (
    "These weights were rounded to 16 bits after the model was scored, so its scores are not theirs. "
    "`prefect-finetune run evaluate -p model=PATH -p data=ROWS` scores them."
)


def _results(found: dict[str, Any], pipeline: str) -> list[EvalResult]:
    return [
        EvalResult(
            pipeline, found["task"], f"{found['task']} ({scores['dataset']})", metric, value, dataset_split=split
        )
        for scores in found["scores"]
        for split, figures in scores["metrics"].items()
        for metric, value in figures.items()
        if metric in scores["intervals"].get(split, ()) and value is not None
    ]


def _scores(found: dict[str, Any]) -> str:
    rows = score_table(found["task"], found["metrics"], found["intervals"], found["baseline"], found["tfidf"])
    remarks = found["warnings"] | {check.capitalize(): text for check, text in found["findings"].items()}
    return f"On dataset {found['dataset']}:\n\n{table(rows)}\n\n{bullets(remarks)}".rstrip()


def model_card(store: Store, model: Artifact, merged: bool = False, keeps_scores: bool = True) -> str:
    found = describe_artifact(store, model)
    kind, adapter = kind_of(found["task"]), bool(found["recipe"].get("lora_rank")) and not merged
    pipeline, name = kind.pipeline, found["base_model"]["name"]
    commit, dataset = hub_commit(found["base_model"]["version"]), found["dataset"]
    header = ModelCardData(
        base_model=name if commit else None,
        library_name="peft" if adapter else kind.library,
        pipeline_tag=pipeline,
        tags=["prefect-finetune"],
        model_name=model.id,
        eval_results=(_results(found, pipeline) if keeps_scores else None) or None,
    )
    rows = ", ".join(f"{count:,} {split}" for split, count in dataset.get("rows", {}).items())
    facts = {
        "Base model": f"{name} at {commit}" if commit else PurePath(name).name,
        "Data": f"{found['task']}, digest {dataset['id']}" + (f": {rows}" if rows else ""),
        "Labels": ", ".join((dataset.get("labels") or ())[:100]),
        "Training": f"{found['training']['steps']:,} steps on {found['hardware']}",
        "Packages": ", ".join(f"{package} {version}" for package, version in found["packages"].items()),
    }
    latest = {each["dataset"]: each for each in found["scores"] if each["metrics"]}
    scores = list(map(_scores, latest.values())) if keeps_scores else [_CHANGED]
    recipe = [{"parameter": key, "value": str(value)} for key, value in found["recipe"].items() if value is not None]
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# Model {model.id}",
        f"{'A LoRA adapter' if adapter else 'A model'} fine-tuned with prefect-finetune.",
        bullets({title: text for title, text in facts.items() if text}),
        *(["## Scores", *scores] if scores else []),
        "## Recipe",
        table(recipe),
        "## Use",
        "`PATH` is this folder or repository.",
        f"```python\n{kind.adapter_usage(dataset.get('labels')) if adapter else kind.usage()}\n```",
        "## Serve",
        *serving_lines(store, model, adapter),
    ]
    return "\n\n".join(parts) + "\n"
