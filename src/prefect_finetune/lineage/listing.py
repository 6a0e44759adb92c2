"""A page of the store's contents. Only that page's manifests are read, so a large store lists quickly."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from prefect_finetune.kinds import kind_of, scored_task
from prefect_finetune.lineage.notes import Origin, evaluations_of, in_threads, read_notes, read_tags
from prefect_finetune.spec.references import DatasetInfo
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import MANIFEST


def tags_by_artifact(store: Store) -> dict[str | None, list[str]]:
    names = defaultdict(list)
    for name, tag in read_tags(store)[0].items():
        names[tag.artifact].append(name)
    return names


def _headline(evaluation: Artifact) -> dict[str, Any] | None:
    for split, figures in evaluation.details["metrics"].items():
        metric = next(iter(kind_of(scored_task(evaluation.details)).shown_metrics(figures)))
        return {"split": split, "metric": metric, "value": figures[metric]}
    return None


def outline(store: Store, artifact: Artifact) -> dict[str, Any]:
    """What an artifact is, in a line."""
    details, kind, notes = artifact.details, artifact.type, read_notes(store, artifact.path)
    scored = [artifact] if kind == "evaluation" else []
    if kind == "model":
        method = " (LoRA)" if details["recipe"].get("lora_rank") else ""
        about = f"{details['base_model_name']} on {details['task']}{method}"
        scored = evaluations_of(store, artifact, notes)
    elif kind == "dataset":
        info = DatasetInfo.model_validate(details["info"])
        about = f"{info.task}: " + ", ".join(f"{size.rows:,} {split}" for split, size in info.splits.items())
    elif kind == "export":
        quantize = "" if details["quantize"] == "none" else f" {details['quantize']}"
        about = f"model {details['model'][:12]} as {details['format']}{quantize}"
    else:
        about = f"model {details['model'][:12]} on dataset {details['dataset'][:12]}"
    return {
        "kind": kind,
        "id": artifact.id,
        "uri": artifact.uri,
        "created": artifact.manifest.created.isoformat(),
        "bytes": sum(entry.size for entry in artifact.manifest.files.values()),
        "run": details.get("flow_run") or (notes.origin or Origin()).run,
        "about": about,
        "score": _headline(scored[0]) if scored else None,
        "verdicts": notes.verdicts,
    }


def list_page(store: Store, kinds: Sequence[str], limit: int, page: int) -> dict[str, Any]:
    """Return one page of artifacts, newest first. Pages count from 1."""
    written = Counter[str]()
    for kind in kinds:
        for name, entry in store.backend.listing(f"{kind}s").items():
            if name.partition("/")[2] == MANIFEST:
                written[f"{kind}s/{name.partition('/')[0]}"] = int(entry.modified * 1e6)
    paths = [path for path, _ in written.most_common()][(page - 1) * limit :][:limit]
    tags = tags_by_artifact(store)

    def read(path: str) -> dict[str, Any]:
        if artifact := store.peek(path):
            return outline(store, artifact) | {"tags": tags[path]}
        kind, _, name = path.partition("s/")
        return {"kind": kind, "id": name, "about": "damaged: no valid manifest", "tags": tags[path]}

    found = {"store": store.uri, "total": len(written), "page": page, "artifacts": in_threads(read, paths)}
    return found | {"damaged": list(read_tags(store)[1].values())}
