"""Opening a model for rewards, and scoring its greedy answers beside its base's."""

from contextlib import chdir

import numpy as np
import pyarrow as pa

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.networks import Loading
from prefect_finetune.engine.running import EngineParts, Scored
from prefect_finetune.engine.session import Advance, Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.errors import InputError
from prefect_finetune.kinds.chat.engine.rows import Conversations
from prefect_finetune.kinds.chat.engine.running import ChatPredictor, Responses
from prefect_finetune.kinds.chat.engine.sampled import PromptFiles, PromptScorer, sampling_of
from prefect_finetune.kinds.grpo.engine.objective import GrpoObjective, Parts, mean_of, rewarder_of, rewards_of
from prefect_finetune.scores.rewards import TRIAL_ROWS, total
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.references import DatasetInfo, Figures


class GrpoFiles(PromptFiles):
    def try_extras(self, inputs: Inputs) -> None:
        """They have worked where the user keeps them, so here they can only lack something that was left there."""
        rows = inputs.rows(next(iter(inputs.job.dataset.info.splits)))
        try:
            with chdir(inputs.session.folder):
                rewarder_of(inputs).try_on(rows.tasks(np.arange(len(rows))[:TRIAL_ROWS]))
        except InputError as error:
            raise InputError(
                f"{error} Only its own file and the Python files that it imports at its top go to the nodes."
            ) from None

    def for_training(
        self, info: DatasetInfo, recipe: Recipe, rows: Conversations, loading: Loading, session: Session
    ) -> GrpoObjective:
        chat = super().for_training(info, recipe, rows, loading, session)
        return GrpoObjective(**vars(chat), sampling=sampling_of(recipe))


class GrpoScorer(PromptScorer[list[Parts]]):
    def __init__(self, inputs: Inputs, strategy: Strategy) -> None:
        self._rewarder = rewarder_of(inputs)
        super().__init__(inputs, strategy)

    def _answered_rows(self, split: str) -> Indices:
        return np.arange(len(self.splits[split]))

    @property
    def amount(self) -> int:
        return sum(map(len, self.questions.values()))

    def run_split(self, split: str, whose: str, advance: Advance) -> Responses[list[Parts]]:
        return Responses([])

    def run(self, whose: str, advance: Advance) -> dict[str, Responses[list[Parts]]]:
        found = super().run(whose, advance)
        for split, given in found.items():
            tasks = self.splits[split].tasks(self._answered_rows(split))
            given.numbers = rewards_of(self._rewarder, self.strategy, tasks, [[each] for each in given.answers])
        return found

    def judge(self, split: str, given: Responses[list[Parts]], base: Responses[list[Parts]] | None) -> Scored:
        rows = given.numbers
        columns = {"reward": np.concatenate([total(parts, 1) for parts in rows])}
        names = dict.fromkeys(name for parts in rows for name in parts)
        if len(names) > 1:
            columns |= {f"{name}_reward": np.concatenate([each.get(name, [np.nan]) for each in rows]) for name in names}
        columns["answer_tokens"] = np.array([len(each.tokens) for each in given.answers], dtype=float)
        figures: Figures = {"rows": int((~np.isnan(columns["reward"])).sum())}
        figures |= {name: mean_of(values) for name, values in columns.items()}
        cut = sum(not each.stopped for each in given.answers)
        if given is not base and cut > len(rows) / 10:
            tokens = self.generation.max_new_tokens
            message = (
                f"{cut:,} of {len(rows):,} answers were cut at max_new_tokens={tokens}, and are scored as they are."
            )
            self.session.caveat("answer length", message)
        table = {name: pa.array(values, from_pandas=True) for name, values in columns.items()}  # NaN becomes null
        return Scored(figures, pa.table({"row": self.splits[split].sources(self._answered_rows(split))} | table))


ENGINE = EngineParts(GrpoFiles, GrpoScorer, ChatPredictor)
