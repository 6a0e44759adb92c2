"""Putting a stored model into MLflow's registry."""

import os
import re
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import Any

from prefect_finetune.client.location import current_store
from prefect_finetune.client.transfer import Merging, write
from prefect_finetune.errors import InputError, TargetError
from prefect_finetune.kinds import kind_of
from prefect_finetune.kinds.serving import MlflowModel
from prefect_finetune.launch.engine import Listen
from prefect_finetune.lineage.details import describe
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.index import resolve

_EXPERIMENT = "prefect-finetune"
_ALIAS = re.compile(r"(?!latest$|v\d+$)[\w-]{1,255}", re.ASCII | re.IGNORECASE)
"""MLflow's rule."""


def _signature(inputs: list[str], served: MlflowModel) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types.schema import Array, ColSpec, DataType, ParamSchema, ParamSpec, Schema

    types = {str: DataType.string, int: DataType.long, float: DataType.double}
    types |= {list[str]: Array(DataType.string), list[float]: Array(DataType.double)}
    params = [ParamSpec(name, types[type(value)], value) for name, value in served.defaults.items()]
    return ModelSignature(
        Schema([ColSpec(DataType.string, name) for name in inputs]),
        Schema([ColSpec(types[each], name, required=False) for name, each in served.outputs.items()]),
        ParamSchema(params) if params else None,
    )


def _add_version(store: Store, model: Artifact, name: str, how: Merging) -> Any:
    import mlflow

    found = describe(store, model)
    scores = {
        f"{split}/{metric}": value
        for each in found.scores[:1]
        for split, figures in each.metrics.items()
        for metric, value in figures.items()
        if value is not None
    }
    details = model.as_model
    kind = kind_of(details.task)
    served = kind.mlflow_model(store, model)
    inputs = list(kind.question([""] * (details.texts or 1), [], None))
    tags = {"model_id": model.id, "dataset_id": details.dataset}
    pins = [f"{each}=={version(each).partition('+')[0]}" for each in ("torch", "transformers", "pandas")]
    known = mlflow.get_experiment_by_name(_EXPERIMENT)
    experiment = known.experiment_id if known else mlflow.create_experiment(_EXPERIMENT)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        folder.mkdir()
        write(store, model, folder, folder, how)
        with mlflow.start_run(experiment_id=experiment, run_name=found.run, tags=tags, nested=True):
            mlflow.log_params({key: value for key, value in details.recipe.items() if value is not None})
            logged = mlflow.pyfunc.log_model(
                name="model",
                python_model=str(served.script),
                artifacts={"model": str(folder)},
                model_config={"trust_remote_code": how.trust_remote_code},
                signature=_signature(inputs, served),
                pip_requirements=[*pins, *served.requirements],
            )
            mlflow.log_metrics(scores, model_id=logged.model_id)
    return mlflow.register_model(logged.model_uri, name, tags=tags | {key: f"{each:g}" for key, each in scores.items()})


def register(
    reference: str,
    name: str | None = None,
    alias: str | None = None,
    mlflow_uri: str | None = None,
    trust_remote_code: bool = False,
    listen: Listen = lambda _: None,
) -> dict[str, Any]:
    """Add a version, unless the registered model has one of this stored model already, and move the alias to it."""
    if not find_spec("mlflow"):
        raise InputError("register needs MLflow, which is missing. Install 'prefect-finetune[mlflow]'.")
    uri = mlflow_uri or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        raise InputError("register needs to know where MLflow is. Give --mlflow-uri, or set MLFLOW_TRACKING_URI.")
    store = current_store()
    model = resolve(store, reference, "model")
    name = name or f"{PurePath(model.as_model.base_model_name).name.lstrip('@')}-{model.as_model.task}"
    tag = reference.removeprefix("@")
    alias = alias or (tag if tag in describe(store, model).tags and _ALIAS.fullmatch(tag) else "candidate")
    if not _ALIAS.fullmatch(alias):
        raise InputError("--alias: MLflow takes letters, digits, - and _, but neither latest nor v1, v2 and so on.")
    if re.search("[/:@]", name):
        raise InputError("--name: MLflow's addresses of models allow none of / : @ in a name. Give another.")

    import mlflow

    mlflow.set_tracking_uri(uri)
    try:
        client = mlflow.MlflowClient()
        same = client.search_model_versions(f"tags.model_id = '{model.id}'")
        known = next((each for each in same if each.name == name), None)
        made = known or _add_version(store, model, name, Merging(True, None, trust_remote_code, listen))
        client.set_registered_model_alias(name, alias, made.version)
    except mlflow.MlflowException as error:
        raise TargetError(f"MLflow did not take the model ({error}). Check its address and credentials.") from error
    registered = {"name": name, "version": int(made.version), "alias": alias, "uri": f"models:/{name}@{alias}"}
    return {"id": model.id, **registered, "existed": bool(known)}
