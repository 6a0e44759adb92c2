"""Results that a release got wrong. They stay in the store, and serve no run as a cached result."""

from prefect_finetune.spec.records import History, is_mostly_skipped, skipped_steps
from prefect_finetune.spec.references import TRAINING_FILE
from prefect_finetune.store.artifacts import Artifact, Store, read_json


def known_fault(store: Store, artifact: Artifact) -> str | None:
    if artifact.manifest.kind != "model":
        return None
    training = artifact.details.get("training", {})
    if training.get("precision") == "fp16":
        history = History.model_validate(read_json(store, artifact, TRAINING_FILE)["history"])
        steps = history.steps[: training.get("kept_step")]
        if is_mostly_skipped(skipped_steps(steps), len(steps)):
            return f"the stored model {artifact.id} skipped most of its steps in fp16"
    return None
