"""Results that a release got wrong. They stay in the store, and serve no run as a cached result."""

from prefect_finetune.spec.records import History, divergence, is_mostly_skipped, skipped_steps
from prefect_finetune.spec.references import TRAINING_FILE
from prefect_finetune.store.artifacts import Artifact, Store, read_json


def known_fault(store: Store, artifact: Artifact, release: str | None) -> str | None:
    """`release` is the one that last made the artifact. Those before 0.5.0 did not say."""
    if release or artifact.type != "model":
        return None
    training, model = artifact.details["training"], f"the stored model {artifact.id}"
    if artifact.details["packages"]["prefect-finetune"] == "0.3.0":
        return f"{model} is from 0.3.0, which read text such as [SEP] as a special token"
    if artifact.details["recipe"]["precision"] == "auto" and training["precision"] != "fp32":
        return f"{model} was trained in {training['precision']} whether or not that hurt it"
    steps = History.model_validate(read_json(store, artifact, TRAINING_FILE)["history"]).steps
    steps = steps[: training.get("kept_step")]
    if is_mostly_skipped(skipped_steps(steps), len(steps)):
        return f"{model} skipped most of its steps"
    return f"{model} diverged" if divergence(steps) else None
