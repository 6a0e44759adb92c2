"""One run as its coordinator holds it: the first job, the target, and what is cached."""

from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.models import stored_model
from prefect_finetune.errors import Interrupted
from prefect_finetune.keys import candidates, evaluate_key, finetune_key, fold_key
from prefect_finetune.kinds import kind_of
from prefect_finetune.launch.hardware import asked_hardware
from prefect_finetune.lineage.labels import lacks_labels
from prefect_finetune.spec.compute import Budget, Sharding
from prefect_finetune.spec.extras import NO_EXTRAS, Extras
from prefect_finetune.spec.fields import Group, Spec
from prefect_finetune.spec.folds import FOLDS, is_too_small_to_decide
from prefect_finetune.spec.jobs import EvaluateJob, Execution, Key, PredictJob, SelfTestJob, TrainJob
from prefect_finetune.spec.outcome import Tracking
from prefect_finetune.spec.parameters import Certainty, Predicting, Scoring
from prefect_finetune.spec.plans import Attempt, Spend, spend_of
from prefect_finetune.spec.records import Advice, Review
from prefect_finetune.spec.references import DatasetRef, EvaluationRef, ModelRef, ModelSource, PredictionsRef
from prefect_finetune.store import Artifact
from prefect_finetune.store.index import find_cached
from prefect_finetune.targets.base import Target

J = TypeVar("J", bound=TrainJob | EvaluateJob | PredictJob | SelfTestJob, covariant=True)
_LONGEST_RENT = "72h"


@dataclass(frozen=True)
class Run(Generic[J]):
    job: J
    execution: Execution
    parameters: Group
    target: Target
    store: FinetuneStore
    scoring: Scoring = field(default_factory=Scoring)
    holder: ModelSource | None = None
    """The model that a promotion must beat. It is scored too, while the machine is there."""
    attempts: list[Attempt] = field(default_factory=list)
    """Filled in as they are made. All that a run does shares its caps."""
    advice: Advice | None = None
    """How finetune/auto came to these parameters."""
    all_rows: DatasetRef | None = None
    """The labelled rows as one split, if the recipe is cross-validated."""
    guard: DatasetRef | None = None
    """The rows on which a language model must not get worse."""

    @property
    def budget(self) -> Budget:
        asked = self.parameters.part(Budget)
        if self.target.rents_machines and not asked.max_duration:
            return asked.model_copy(update={"max_duration": _LONGEST_RENT})
        return asked

    @property
    def spend(self) -> Spend:
        return spend_of(self.attempts, self.execution.compute)

    @property
    def inference(self) -> Scoring | Predicting:
        """How the model is run once it is trained."""
        return self.job.predicting if isinstance(self.job, PredictJob) else self.scoring

    @property
    def own_key(self) -> Key:
        """The key that its job writes under, which names its checkpoints too. A rehearsal has one of its own."""
        assert self.job.key
        return candidates(self.job.key, self.execution.rehearsal)[0]

    @property
    def decides_by_folds(self) -> bool:
        return isinstance(self.job, TrainJob) and bool(self.all_rows) and is_too_small_to_decide(self.job.dataset.info)

    def folds(self) -> "list[Run[TrainJob]]":
        """Return the trainings of its cross-validation, if it has one."""
        job = self.job
        if not (isinstance(job, TrainJob) and self.all_rows):
            return []
        recipe = job.recipe.model_copy(update=dict.fromkeys(Certainty.model_fields))
        training = finetune_key(job.dataset.id, job.model, recipe)
        shared = {"recipe": recipe, "tracking": Tracking(), "pause_at": None}
        jobs = [
            job.model_copy(update=shared | {"key": fold_key(training, fold), "fold": fold}) for fold in range(FOLDS)
        ]
        return [Run(each, self.execution, self.parameters, self.target, self.store) for each in jobs]

    def fold_answers(self) -> list[Artifact]:
        answers = [fold.cached() for fold in self.folds()]
        if not all(answers):
            raise Interrupted("A fold's answers have been removed from the store. Run it again.")
        return list(filter(None, answers))

    def job_for_the_engine(self, **changes: object) -> J:
        execution = self.execution
        sharding = execution.sharding if isinstance(self.job, TrainJob | SelfTestJob) else Sharding()
        hardware = asked_hardware(execution.compute, execution.emulate_gpus, sharding)
        own = {"key": self.own_key, "hardware": hardware, "run_id": execution.run_id}
        return self.job.model_copy(update=own | changes)  # type: ignore[return-value]

    def cached(self) -> Artifact | None:
        """Return its job's output, if the store has it."""
        assert self.job.key
        return find_cached(self.store.opened, self.job.key, self.execution).artifact

    def cache_hits(self) -> dict[str, bool]:
        """Return, for the dataset and each output, whether the store has it."""
        if isinstance(self.job, SelfTestJob):
            return {}
        hits = {"dataset": self.job.dataset.cached}
        output = self.cached()
        if isinstance(self.job, PredictJob):
            return hits | {"predictions": bool(output)}
        if self.holder:
            is_own = bool(output and output.id == self.holder.version)
            hits["holder"] = is_own or bool(self.scoring_of_holder(self.holder).cached())
        if self.guard:
            model = self.job.model if isinstance(self.job, EvaluateJob) else output and self.source_of(output.id)
            hits["guard"] = bool(model and self.scoring_of_guard(model).cached())
        if isinstance(self.job, EvaluateJob):
            return hits | {"evaluation": bool(output)}
        hits |= {f"fold {number}": bool(fold.cached()) for number, fold in enumerate(self.folds(), start=1)}
        scored = output and self.scoring_of(output.id).cached()
        return hits | {"model": bool(output), "evaluation": bool(scored)}

    def _scoring_of(
        self, model: ModelSource, dataset: DatasetRef, scoring: Scoring, extras: Extras, is_older: bool = False
    ) -> "Run[EvaluateJob]":
        key = evaluate_key(dataset.id, model, scoring, is_older, extras)
        job = EvaluateJob(
            store=self.job.store,
            key=key,
            dataset=dataset,
            model=model,
            scoring=scoring,
            extras=extras,
            lacks_labels=is_older,
        )
        return Run(job, self.execution, self.parameters, self.target, self.store, scoring, attempts=self.attempts)

    def source_of(self, model_id: str) -> ModelSource:
        """Return the model that it has trained."""
        assert not isinstance(self.job, SelfTestJob)
        return stored_model(self.store.opened.load(f"models/{model_id}"), self.job.model.trust_remote_code)

    def scoring_of(self, model_id: str) -> "Run[EvaluateJob]":
        assert not isinstance(self.job, SelfTestJob)
        return self._scoring_of(self.source_of(model_id), self.job.dataset, self.scoring, self.job.extras.for_scoring)

    def scoring_of_guard(self, model: ModelSource) -> "Run[EvaluateJob]":
        """The guard's rows are read whole, however short the task's are, and need no written answers."""
        assert self.guard
        whole = model.model_copy(update={"max_length": None})
        return self._scoring_of(whole, self.guard, Scoring(answer_rows=0), NO_EXTRAS)

    def scoring_of_holder(self, holder: ModelSource, trained_length: int | None = None) -> "Run[EvaluateJob]":
        """Return the scoring of a tag's holder on these rows. `refresh` is meant for the candidate alone."""
        assert not isinstance(self.job, SelfTestJob)
        length = self.scoring.max_length
        if kind_of(self.job.dataset.info.task).generates:  # both must be scored on the same tokens
            length = length or trained_length or self.job.max_length
        rows = self.all_rows if self.all_rows and self.decides_by_folds else self.job.dataset
        model = self.store.opened.peek(f"models/{holder.version}")
        is_older = bool(model and lacks_labels(self.store.opened, model, rows.info))
        options = self.scoring.model_copy(update={"max_length": length})
        scoring = self._scoring_of(holder, rows, options, self.job.extras.for_scoring, is_older)
        return replace(scoring, execution=self.execution.model_copy(update={"refresh": False}))


ModelRun = Run[TrainJob | EvaluateJob | PredictJob]
ScoredRun = Run[TrainJob | EvaluateJob]
AnyRun = Run[TrainJob | EvaluateJob | PredictJob | SelfTestJob]


class Results(Spec):
    model: ModelRef | None = None
    evaluation: EvaluationRef | None = None
    cross_validation: EvaluationRef | None = None
    guard: EvaluationRef | None = None
    predictions: PredictionsRef | None = None
    review: Review | None = None

    @property
    def main_output(self) -> str:
        """The path that a run's name and its tag stand for."""
        made = {"models": self.model, "predictions": self.predictions, "evaluations": self.evaluation}
        return next(f"{folder}/{each.id}" for folder, each in made.items() if each)
