from prefect_finetune.kinds import kind_of
from prefect_finetune.store import Artifact, Store


def serving_lines(store: Store, model: Artifact, is_adapter: bool) -> list[str]:
    return kind_of(model.as_model.task).serving_lines(store, model, is_adapter)
