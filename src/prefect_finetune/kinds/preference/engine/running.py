"""Opening a model for pairs, and scoring it against its base. It predicts as any language model does."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prefect_finetune.engine.networks import Loading
from prefect_finetune.engine.running import EngineParts, Scored
from prefect_finetune.engine.session import Advance, Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.kinds.chat.calls import Message
from prefect_finetune.kinds.chat.engine.files import ChatFiles
from prefect_finetune.kinds.chat.engine.generation import Answer
from prefect_finetune.kinds.chat.engine.rows import Conversations
from prefect_finetune.kinds.chat.engine.running import AnsweringScorer, ChatPredictor, Question, Responses
from prefect_finetune.kinds.preference import USUAL_BETA, Preference
from prefect_finetune.kinds.preference.engine.objective import PreferenceObjective
from prefect_finetune.kinds.preference.engine.rows import Pairs, tokenise_pairs
from prefect_finetune.kinds.preference.metrics import mean_scores
from prefect_finetune.spec.jobs import DataJob, EvaluateJob
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.references import TRAINING_FILE, DatasetInfo


class PreferenceFiles(ChatFiles):
    def tokenise(self, file: Path, info: DatasetInfo, max_length: int, folder: Path) -> dict[str, int]:
        return tokenise_pairs(file, self.chat, max_length, folder)

    def rows(self, dataset: Path, tokens: Path, split: str, info: DatasetInfo) -> Pairs:
        return Pairs(tokens, split)

    def conversation(self, prompt: str, label: Any) -> list[Message]:
        return super().conversation(prompt, label["chosen"])

    def require_fit(self, job: DataJob) -> None:
        if isinstance(job, EvaluateJob) and not job.model.base:
            raise self._refusal(
                "was not trained here, and rewards are measured against a model's base. Give a stored model as @ID."
            )

    def for_training(
        self, info: DatasetInfo, recipe: Recipe, rows: Conversations, loading: Loading, session: Session
    ) -> PreferenceObjective:
        chat = super().for_training(info, recipe, rows, loading, session)
        return PreferenceObjective(**vars(chat), beta=recipe.part(Preference).beta or USUAL_BETA)

    def for_running(self, job: DataJob, max_length: int, strategy: Strategy) -> PreferenceObjective:
        recipe = json.loads((self.folder / TRAINING_FILE).read_bytes())["recipe"]
        beta = recipe.get("beta", USUAL_BETA)  # the model need not have been trained on pairs
        return PreferenceObjective(**vars(super().for_running(job, max_length, strategy)), beta=beta)


LogProbs = NDArray[Any]
"""[pairs, 2]: of the chosen and the rejected answer."""


class PreferenceScorer(AnsweringScorer[LogProbs]):
    model: PreferenceObjective

    def reference(self, question: Question) -> str:
        return str(question.messages[-1]["content"])

    def shown(self, written: Answer) -> str:
        return written.text

    def run_split(self, split: str, whose: str, advance: Advance) -> Responses[LogProbs]:
        log_probs = self.model.row_outputs(self.strategy, self.splits[split], advance).numpy()
        if not np.isfinite(log_probs).all():
            raise NonFiniteLoss.in_outputs(whose)
        return Responses(log_probs)

    def judge(self, split: str, given: Responses[LogProbs], base: Responses[LogProbs] | None) -> Scored:
        assert base, "`require_fit` refuses a model without one"
        margins = self.model.margins(given.numbers, base.numbers)
        figures = mean_scores(margins)
        if answers := given.answers:  # DPO tends to make them longer, which these figures would show
            figures |= {"answer_tokens": fmean(len(each.tokens) for each in answers), "answered_rows": len(answers)}
        if given is base:
            return Scored(figures, None)
        if unfinished := sum(not each.stopped for each in answers + base.answers):
            self.session.caveat(
                "answer length",
                f"{unfinished} of {2 * len(answers)} answers were cut at {self.generation.max_new_tokens} tokens, so "
                "answer_tokens is too low. Raise max_new_tokens.",
            )
        columns = {"row": self.splits[split].sources(np.arange(len(margins))), "reward_margin": margins}
        for prefix, values in (("", given.numbers), ("reference_", base.numbers)):
            columns |= {f"{prefix}chosen_logp": values[:, 0], f"{prefix}rejected_logp": values[:, 1]}
        return Scored(figures, pa.table(columns))


ENGINE = EngineParts(PreferenceFiles, PreferenceScorer, ChatPredictor)
