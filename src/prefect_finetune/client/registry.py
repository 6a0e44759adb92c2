"""Putting a stored model into MLflow's registry."""

import os
import re
import tempfile
from importlib.metadata import version
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import Any

from prefect_finetune.client.location import current_store
from prefect_finetune.client.transfer import Merging, write
from prefect_finetune.errors import InputError, TargetError
from prefect_finetune.kinds import folder_of, kind_of
from prefect_finetune.launch.engine import Listen
from prefect_finetune.lineage.details import describe_artifact
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import read_json
from prefect_finetune.store.index import resolve

_EXPERIMENT = "prefect-finetune"
_ALIAS = re.compile(r"(?!latest$|v\d+$)[\w-]{1,255}", re.ASCII | re.IGNORECASE)
"""MLflow's rule."""


def _signature(store: Store, model: Artifact) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types.schema import Array, ColSpec, DataType, ParamSchema, ParamSpec, Schema

    kind, task = kind_of(model.details["task"]), folder_of(model.details["task"])
    outputs, params = {"prediction": DataType.string}, []
    if kind.generates:
        params = [ParamSpec("max_new_tokens", "long", 256)]
    elif task == "embeddings":
        outputs, params = {"prediction": Array(DataType.double)}, [ParamSpec("embed_as", "string", "document")]
    elif task == "classify":
        outputs = {
            "regression": {"prediction": DataType.double},
            "multi_label_classification": {"prediction": Array(DataType.string)},
        }.get(read_json(store, model, "config.json").get("problem_type"), outputs | {"confidence": DataType.double})
    inputs = kind.question([""] * (model.details.get("texts") or 1), [], None)
    return ModelSignature(
        Schema([ColSpec("string", name) for name in inputs]),
        Schema([ColSpec(type, name) for name, type in outputs.items()]),
        ParamSchema(params) if params else None,
    )


def _add_version(store: Store, model: Artifact, found: dict[str, Any], name: str, how: Merging) -> Any:
    import mlflow

    scores = {
        f"{split}/{metric}": value
        for each in found["scores"][:1]
        for split, figures in each["metrics"].items()
        for metric, value in figures.items()
        if value is not None
    }
    task, tags = folder_of(found["task"]), {"model_id": model.id, "dataset_id": found["dataset"]["id"]}
    pins = [f"{each}=={version(each).partition('+')[0]}" for each in ("torch", "transformers", "pandas")]
    settings = {"task": task, "pipeline": kind_of(found["task"]).pipeline, "trust_remote_code": how.trust_remote_code}
    known = mlflow.get_experiment_by_name(_EXPERIMENT)
    experiment = known.experiment_id if known else mlflow.create_experiment(_EXPERIMENT)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "model")).mkdir()
        write(store, model, folder, folder, how)
        with mlflow.start_run(experiment_id=experiment, run_name=found["run"], tags=tags, nested=True):
            mlflow.log_params({key: value for key, value in found["recipe"].items() if value is not None})
            logged = mlflow.pyfunc.log_model(
                name="model",
                python_model=str(files("prefect_finetune") / "engine/export/mlflow_model.py"),
                artifacts={"model": str(folder)},
                model_config=settings,
                signature=_signature(store, model),
                pip_requirements=pins + ["sentence-transformers"] * (task == "embeddings"),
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
    if not (uri := mlflow_uri or os.environ.get("MLFLOW_TRACKING_URI")):
        raise InputError("register needs to know where MLflow is. Give --mlflow-uri, or set MLFLOW_TRACKING_URI.")
    found = describe_artifact(store := current_store(), model := resolve(store, reference, "model"))
    name = name or f"{PurePath(found['base_model']['name']).name.lstrip('@')}-{found['task']}"
    tag = reference.removeprefix("@")
    alias = alias or (tag if tag in found["tags"] and _ALIAS.fullmatch(tag) else "candidate")
    if not _ALIAS.fullmatch(alias):
        raise InputError("--alias: MLflow takes letters, digits, - and _, but neither latest nor v1, v2 and so on.")
    if re.search("[/:@]", name):
        raise InputError("--name: MLflow's addresses of models allow none of / : @ in a name. Give another.")

    import mlflow

    mlflow.set_tracking_uri(uri)
    try:
        same = (client := mlflow.MlflowClient()).search_model_versions(f"tags.model_id = '{model.id}'")
        known = next((each for each in same if each.name == name), None)
        made = known or _add_version(store, model, found, name, Merging(True, None, trust_remote_code, listen))
        client.set_registered_model_alias(name, alias, made.version)
    except mlflow.MlflowException as error:
        raise TargetError(f"MLflow did not take the model ({error}). Check its address and credentials.") from error
    registered = {"name": name, "version": int(made.version), "alias": alias, "uri": f"models:/{name}@{alias}"}
    return {"id": model.id, **registered, "existed": bool(known)}
