"""The work that a coordinator sends to a target. It travels as JSON."""

import time
from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, TypeAdapter

from prefect_finetune import __version__
from prefect_finetune.data.models import stored_model
from prefect_finetune.keys import candidates, evaluate_key, finetune_key, predict_key, selftest_key
from prefect_finetune.kinds import kind_of
from prefect_finetune.spec.fields import Spec
from prefect_finetune.spec.jobs import CheckResult, EvaluateJob, Execution, Key, PredictJob, TrainJob
from prefect_finetune.spec.parameters import Predicting, Recipe, Scoring
from prefect_finetune.spec.references import DatasetRef, EvaluationRef, ModelRef, ModelSource, PredictionsRef
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.index import find_cached


class Work(Spec, ABC):
    execution: Execution
    version: str = __version__

    @property
    @abstractmethod
    def key(self) -> Key:
        """The key of its first task."""

    @property
    def own_key(self) -> Key:
        """The key that it writes under, which names its checkpoints too. A rehearsal's differs from `key`."""
        return candidates(self.key, self.execution.rehearsal)[0]

    def cache_hits(self, store: Store) -> dict[str, bool]:
        """Return, for the dataset and each output, whether the store has it."""
        return {}

    def executed_with(self, **changes: Any) -> Self:
        return self.model_copy(update={"execution": self.execution.model_copy(update=changes)})

    def stopping_in(self, seconds: float | None) -> Self:
        return self if seconds is None else self.executed_with(stop_at=time.time() + seconds)


class SelfTest(Work):
    """Run the quick self-test, or just these checks."""

    type: Literal["selftest"] = "selftest"
    checks: list[str]

    @property
    def key(self) -> Key:
        return selftest_key(self.execution.run_id)


class ModelWork(Work):
    role: ClassVar[str]
    """What a run's result calls the model."""
    dataset: DatasetRef
    model: ModelSource

    @property
    @abstractmethod
    def inference(self) -> Scoring | Predicting:
        """How the model is run once it is trained."""

    @abstractmethod
    def engine_job(self, store: Store, **fields: Any) -> TrainJob | EvaluateJob | PredictJob:
        """Return the job of its first task. `fields` replace the job's own."""

    def cached(self, store: Store) -> Artifact | None:
        """Return the output of its first task, if the store has it."""
        return find_cached(store, self.key, self.execution).artifact

    def _job_fields(self, store: Store) -> dict[str, Any]:
        own = {"key": self.own_key, "dataset": self.dataset, "model": self.model}
        return own | {"store": store.uri, "run_id": self.execution.run_id}


class Predict(ModelWork):
    type: Literal["predict"] = "predict"
    role = "used_model"
    predicting: Predicting

    @property
    def key(self) -> Key:
        return predict_key(self.dataset.id, self.model, self.predicting)

    @property
    def inference(self) -> Predicting:
        return self.predicting

    def engine_job(self, store: Store, **fields: Any) -> PredictJob:
        own = {"predicting": self.predicting, "shard_rows": self.execution.shard_rows}
        return PredictJob(**self._job_fields(store) | own | fields)

    def cache_hits(self, store: Store) -> dict[str, bool]:
        return {"dataset": self.dataset.cached, "predictions": bool(self.cached(store))}


class ScoredWork(ModelWork):
    scoring: Scoring = Scoring()
    holder: ModelSource | None = None
    """The model that a promotion must beat. It is scored too, while the machine is there."""

    @property
    def inference(self) -> Scoring:
        return self.scoring

    @property
    def max_length(self) -> int | None:
        """The length that the scored model is trained with."""
        return self.model.max_length

    def scoring_of(self, holder: ModelSource, max_length: int | None = None) -> "Evaluate":
        """Return the work of scoring a tag's holder on these rows. `refresh` is meant for the candidate alone."""
        length = self.scoring.max_length
        if kind_of(self.dataset.info.task).generates:  # both must be scored on the same tokens
            length = length or max_length or self.max_length
        scoring = self.scoring.model_copy(update={"max_length": length})
        execution = self.executed_with(refresh=False).execution
        return Evaluate(dataset=self.dataset, model=holder, scoring=scoring, execution=execution)

    def _other_hits(self, store: Store) -> dict[str, bool]:
        holder = {"holder": bool(self.scoring_of(self.holder).cached(store))} if self.holder else {}
        return {"dataset": self.dataset.cached} | holder


class Evaluate(ScoredWork):
    type: Literal["evaluate"] = "evaluate"
    role = "scored_model"

    @property
    def key(self) -> Key:
        return evaluate_key(self.dataset.id, self.model, self.scoring)

    def engine_job(self, store: Store, **fields: Any) -> EvaluateJob:
        return EvaluateJob(**self._job_fields(store) | {"scoring": self.scoring} | fields)

    def cache_hits(self, store: Store) -> dict[str, bool]:
        return self._other_hits(store) | {"evaluation": bool(self.cached(store))}


class Train(ScoredWork):
    """Fine-tune the model, and then score the result."""

    type: Literal["train"] = "train"
    role = "base_model"
    recipe: Recipe

    @property
    def key(self) -> Key:
        return finetune_key(self.dataset.id, self.model, self.recipe)

    @property
    def max_length(self) -> int | None:
        return self.recipe.max_length

    def engine_job(self, store: Store, **fields: Any) -> TrainJob:
        own = self.execution.model_dump(include={"checkpointing", "tracking", "flow_run", "pause_at"}) | {
            "recipe": self.recipe
        }
        return TrainJob(**self._job_fields(store) | own | fields)

    def cache_hits(self, store: Store) -> dict[str, bool]:
        if not (trained := self.cached(store)):
            return self._other_hits(store) | {"model": False, "evaluation": False}
        key = evaluate_key(self.dataset.id, stored_model(trained, self.model.trust_remote_code), self.scoring)
        scored = find_cached(store, key, self.execution).artifact
        return self._other_hits(store) | {"model": True, "evaluation": bool(scored)}


WORK: TypeAdapter[Train | Evaluate | Predict | SelfTest] = TypeAdapter(
    Annotated[Train | Evaluate | Predict | SelfTest, Field(discriminator="type")], config=ConfigDict(defer_build=True)
)


class Results(Spec):
    model: ModelRef | None = None
    evaluation: EvaluationRef | None = None
    predictions: PredictionsRef | None = None
    checks: list[CheckResult] | None = None

    @property
    def main_output(self) -> str:
        """The path that a run's name and its tag stand for."""
        made = {"models": self.model, "predictions": self.predictions, "evaluations": self.evaluation}
        return next(f"{folder}/{each.id}" for folder, each in made.items() if each)
