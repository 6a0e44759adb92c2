"""Opening a student beside its teacher, and scoring how far it and its base are from that teacher."""

import numpy as np
import pyarrow as pa

from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.networks import Loading
from prefect_finetune.engine.running import EngineParts, Scored
from prefect_finetune.engine.session import Advance, Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.errors import InputError, NonFiniteLoss
from prefect_finetune.kinds.chat.engine.rows import Conversations
from prefect_finetune.kinds.chat.engine.running import ChatPredictor, Responses
from prefect_finetune.kinds.chat.engine.sampled import PromptFiles, PromptScorer, sampling_of
from prefect_finetune.kinds.distill.engine.objective import DistillObjective, figures_of
from prefect_finetune.scores.outcomes import Array
from prefect_finetune.spec.jobs import DataJob, TrainJob
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.references import DatasetInfo
from prefect_finetune.spec.workload import Workload

Columns = dict[str, Array]


class DistillFiles(PromptFiles):
    @property
    def limit(self) -> int:
        return min(super().limit, self.teacher.limit) if self.teacher else super().limit

    def require_fit(self, job: DataJob) -> None:
        if isinstance(job, TrainJob) and self.teacher and self.teacher.source.version == job.model.version:
            raise InputError("teacher: it is the model itself, which has nothing to learn from it. Choose another.")

    def with_its_own_work(self, workload: Workload, job: DataJob) -> Workload:
        size = self.teacher.skeleton.num_parameters() if self.teacher else 0
        return super().with_its_own_work(workload, job).model_copy(update={"teacher_parameters": size})

    def for_training(
        self, info: DatasetInfo, recipe: Recipe, rows: Conversations, loading: Loading, session: Session
    ) -> DistillObjective:
        chat = super().for_training(info, recipe, rows, loading, session)
        return DistillObjective(**vars(chat), sampling=sampling_of(recipe))


class DistillScorer(PromptScorer[Columns]):
    model: DistillObjective

    def __init__(self, inputs: Inputs, strategy: Strategy) -> None:
        super().__init__(inputs, strategy)
        self.model = DistillObjective(**vars(self.model), sampling=sampling_of(self.scoring))
        self.model.load_teacher(self.files, strategy)

    def run_split(self, split: str, whose: str, advance: Advance) -> Responses[Columns]:
        rows = self.splits[split]
        columns = self.model.divergences(self.strategy, rows, np.arange(len(rows)), advance)
        if not np.isfinite(columns["kl"]).all():
            raise NonFiniteLoss.in_outputs(f"{whose} or its teacher")
        return Responses(columns)

    def judge(self, split: str, given: Responses[Columns], base: Responses[Columns] | None) -> Scored:
        rows = self.splits[split]
        return Scored(figures_of(given.numbers), pa.table({"row": rows.sources(np.arange(len(rows)))} | given.numbers))


ENGINE = EngineParts(DistillFiles, DistillScorer, ChatPredictor)
