"""From the names of a run's extra inputs to their content, which is in the store or pinned to a version."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from prefect_finetune.blocks.huggingface import hub_token
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.models import pin_model
from prefect_finetune.errors import InputError, about
from prefect_finetune.keys import digest
from prefect_finetune.kinds import kind_of, reader_of
from prefect_finetune.report.progress import log
from prefect_finetune.scores.functions import code_files
from prefect_finetune.scores.rewards import TRIAL_ROWS, Rewarder, Task, load_reward
from prefect_finetune.settings import current_settings
from prefect_finetune.spec.extras import USUAL_REPLAY_FRACTION, ExtraInputs, Extras, Judging, Replay, Rewards
from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.parameters import ModelChoice, Sampling
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import DatasetRef, ModelSource
from prefect_finetune.store import Store
from prefect_finetune.tasks import download
from prefect_finetune.tasks.own_metrics import time_limit


def _chats(name: str) -> DataSource:
    return DataSource.parse({"data": name, "kind": reader_of("prompts").task})


def rows_to_replay(parameters: Group, store: FinetuneStore) -> list[DatasetRef]:
    """Return the dataset of `replay_data`, or none."""
    name = parameters.part(ExtraInputs).replay_data
    if not name:
        return []
    with about("replay_data"):
        dataset = download(_chats(name), Sampling(), store, holds_out=False)
    if "train" not in dataset.info.splits:
        raise InputError(f"replay_data: it has no train split, only {', '.join(dataset.info.splits)}. Give one file.")
    return [dataset]


def guard_rows(
    parameters: Group, dataset: DatasetRef, model: ModelSource, store: FinetuneStore, learned: Sequence[DatasetRef] = ()
) -> DatasetRef | None:
    """Return the rows of `guard_data`, without any that the model knows or is about to learn."""
    name = parameters.part(ExtraInputs).guard_data
    if not name:
        return None
    if not kind_of(dataset.info.task).is_conversational:
        raise InputError("guard_data: it applies to a language model. Leave it out.")
    sampling = Sampling(max_eval_rows=parameters.part(Sampling).max_eval_rows)
    with about("guard_data"):
        guard = download(_chats(name), sampling, store, for_training=False, models=[model], learned=learned)
    if not guard.info.decision_split:
        raise InputError("guard_data: it has only training rows. Give a file, or a dataset with a validation split.")
    return guard


def _teacher(name: str, parameters: Group, store: FinetuneStore) -> ModelSource:
    if name.startswith("llm://"):
        raise InputError(
            "teacher: an endpoint gives answers, and not their distribution. Give a Hub id, a folder or a stored model."
        )
    choice = ModelChoice(model=name, trust_remote_code=parameters.part(ModelChoice).trust_remote_code)
    with about("teacher"):
        teacher = pin_model(choice, store.opened, current_settings().base_folder, hub_token())
    log(f"Teacher: {teacher.name}.")
    return teacher


def _try_rewards(names: list[str], parameters: Group, dataset: DatasetRef, store: Store) -> None:
    limit = time_limit(parameters, "rewards")
    with limit():
        rewarder = Rewarder([replace(load_reward(name, current_settings().base_folder), limit=limit) for name in names])
    rows = kind_of(dataset.info.task).example_outputs(store, dataset, TRIAL_ROWS)
    rewarder.require_references(any(rows.truth))
    rewarder.try_on(list(map(Task, rows.texts, rows.truth)))


def store_rewards(names: list[str], folder: Path, store: Store) -> Rewards:
    """Put the code of the user's own in the store, for the nodes."""
    stored_names = []
    files: dict[str, Path] = {}
    for number, name in enumerate(names):
        own = code_files(name, folder) if ":" in name else {}
        stored_names.append(f"{next(iter(own))}:{name.rpartition(':')[2]}" if own else name)
        files |= {f"{number}/{path}": file for path, file in own.items()}
    artifact = store.publish("script", files, {"name": ", ".join(stored_names)}).path if files else None
    metrics = [load_reward(name, folder) for name in names]
    version = digest(sorted([each.name, each.source] for each in metrics))
    return Rewards(names=stored_names, version=version, artifact=artifact)


def pin_extras(
    parameters: Group, dataset: DatasetRef, store: FinetuneStore, replayed: Sequence[DatasetRef] = ()
) -> Extras:
    asked = parameters.part(ExtraInputs)
    kind = kind_of(dataset.info.task)
    for name, value in asked.part(Judging):
        if value and name != kind.judged_by:
            raise InputError(f"{name}: it does not apply to {kind.holds}. Leave it out.")
        if not value and name == kind.judged_by:
            raise InputError(f"{name}: these rows are scored by it. Set it, or kind=instruct to score a model's loss.")
    if asked.rewards:
        _try_rewards(asked.rewards, parameters, dataset, store.opened)
    fraction = asked.replay_fraction or USUAL_REPLAY_FRACTION
    return Extras(
        teacher=_teacher(asked.teacher, parameters, store) if asked.teacher else None,
        rewards=store_rewards(asked.rewards, current_settings().base_folder, store.opened) if asked.rewards else None,
        replay=Replay(dataset=replayed[0], fraction=fraction) if replayed else None,
    )
