"""The parameters that say what becomes of a result: its tag, its promotion, its trackers and its delivery."""

import json
import os
from importlib.util import find_spec
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from prefect_finetune.errors import InputError
from prefect_finetune.spec.fields import Group, Listed, Tag, Text


class Outcome(Group):
    refresh: bool = Field(False, description="Do the work again even if it is cached.")
    tag: Tag | None = Field(
        None, description="Give this name to the run's output, so that you can refer to it as @NAME."
    )


def _renames(value: Any) -> Any:
    if isinstance(value, str):
        value = json.loads(value) if value.lstrip().startswith("{") else value.split(",")
    if isinstance(value, list):
        pairs = [str(each).split("=") for each in value if str(each or "").strip()]
        if any(len(pair) != 2 for pair in pairs):
            raise ValueError("give pairs of names, as in refund=returns,bug=fault")
        value = {old.strip(): new.strip() for old, new in pairs}
    return value or None


class Promotion(Group):
    promote: Tag | None = Field(
        None,
        description="Move this tag to the new model if it is significantly better than the model that has the tag now.",
    )
    promote_metric: Text | None = Field(
        None, description="This metric decides a promotion. The default is the task's main metric."
    )
    promote_margin: float = Field(
        0, ge=0, description="To be promoted, a model must gain more than this, in the metric's units."
    )
    promote_confidence: float = Field(
        0.95, ge=0.5, le=0.999, description="At 0.95, a model that is no better is promoted at most 2.5% of the time."
    )
    renamed_labels: Annotated[dict[str, Text] | None, BeforeValidator(_renames)] = Field(
        None, description="These classes have new names since the tag's current model was trained, as in old=new."
    )
    confirm_promotion: bool = Field(
        False, description="If the new model passes the gate, wait for your approval before the tag moves."
    )

    @model_validator(mode="after")
    def _rules_need_a_tag(self) -> Self:
        for name, field in Promotion.model_fields.items():
            if not self.promote and getattr(self, name) != field.default:
                raise ValueError(f"{name}: it applies to a promotion. Set promote to a tag, or leave it out.")
        if self.promote and self.promote == getattr(self, "tag", None):
            raise ValueError("tag: it would move the tag of promote without the test. Give another, or leave it out.")
        return self


class Tracking(Group):
    """Where training is logged, besides Prefect. None of it is in a key."""

    track: Annotated[list[Literal["mlflow", "tensorboard", "wandb"]], Listed] | None = Field(
        None, description="Also log the recipe, the loss and the scores to these experiment trackers."
    )
    track_project: Tag = Field(
        "prefect-finetune", description="The trackers log to the project or experiment of this name."
    )
    mlflow_uri: Text | None = Field(
        None,
        description="MLflow logs to this tracking URI. The default is MLFLOW_TRACKING_URI on the machine that trains.",
    )

    @model_validator(mode="after")
    def _uri_needs_mlflow(self) -> Self:
        if self.mlflow_uri and "mlflow" not in (self.track or ()):
            raise ValueError("mlflow_uri: nothing is logged to MLflow. Set track=mlflow, or leave it out.")
        return self

    def require_usable(self) -> None:
        """Refuse a tracker that this machine cannot log to."""
        for name in self.track or ():
            if find_spec(name) is None:
                raise InputError(
                    f"track: {name} is not installed where training runs. Install prefect-finetune[{name}]."
                )
        if "mlflow" in (self.track or ()) and not (self.mlflow_uri or os.environ.get("MLFLOW_TRACKING_URI")):
            raise InputError("track: MLflow needs a place to log to. Set mlflow_uri, or MLFLOW_TRACKING_URI.")


class Delivery(Group):
    output: Text | None = Field(
        None,
        description="Write the rows to this .csv, .xlsx, .jsonl or .parquet file, which may be an s3:// URI, or to the "
        "table sql://BLOCK/TABLE. They are always kept in the store too.",
    )
    overwrite: bool = Field(
        False, description="Replace the output even if it is not an earlier run's, or has been edited."
    )
    shard_rows: int | None = Field(
        None,
        ge=1,
        description="Save progress after every this many rows. The default for each process is 4,096 texts, or 64 "
        "answers (1,024 on a GPU).",
    )
