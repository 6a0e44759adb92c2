"""A model against its base on held-out pairs, and the answers of both to a few of the prompts."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from prefect_finetune.engine.baseline import base_of
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.objectives.chat.evaluation import sample_questions
from prefect_finetune.engine.objectives.chat.generation import Answer, answer
from prefect_finetune.engine.objectives.preference.files import PreferenceFiles
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.kinds.chat.records import ANSWERS_FILE, Comparison
from prefect_finetune.kinds.preference.metrics import mean_scores
from prefect_finetune.spec.jobs import EvaluateJob
from prefect_finetune.spec.parameters import Generation
from prefect_finetune.spec.references import Figures


def _lengths(answers: list[Answer]) -> Figures:
    """DPO tends to make answers longer, which these figures would show."""
    if not answers:
        return {}
    return {"answer_tokens": fmean(len(each.tokens) for each in answers), "answered_rows": len(answers)}


def evaluate(job: EvaluateJob, inputs: Inputs, strategy: Strategy, session: Session, output: Path) -> dict[str, Any]:
    files, options = inputs.files, Generation(max_new_tokens=job.scoring.answer_tokens)
    assert isinstance(files, PreferenceFiles)
    files.require_fit(job)
    rows = {split: inputs.rows(split) for split in job.dataset.info.held_out}
    questions = {
        split: list(sample_questions(inputs.dataset / f"{split}.parquet", pairs, files, job.scoring.answers))
        for split, pairs in rows.items()
    }
    advance = session.counting(total := 2 * sum(map(len, rows.values())))
    model = files.for_scoring(inputs.max_length, strategy)

    def run() -> tuple[dict[str, NDArray[Any]], dict[str, list[Answer]]]:
        model.enable_packing(strategy, list(rows.values()), session)
        log_probs = {split: model.row_outputs(strategy, pairs, advance).numpy() for split, pairs in rows.items()}
        if not all(np.isfinite(each).all() for each in log_probs.values()):
            raise NonFiniteLoss.in_outputs()
        prompts = {split: [question.prompt for question in asked] for split, asked in questions.items()}
        return log_probs, {split: answer(model, strategy, each, options) for split, each in prompts.items()}

    own, after = run()
    with base_of(model, inputs, strategy):
        reference, before = run()
    advance(total)
    if not strategy.accelerator.is_main_process:
        return {}

    metrics, baseline, answers = {}, {}, {}
    for split, pairs in rows.items():
        margins = model.margins(own[split], reference[split])
        columns = {"row": pairs.sources(np.arange(len(pairs))), "reward_margin": margins}
        for prefix, values in (("", own[split]), ("reference_", reference[split])):
            columns |= {f"{prefix}chosen_logp": values[:, 0], f"{prefix}rejected_logp": values[:, 1]}
        pq.write_table(pa.table(columns), output / "predictions" / f"{split}.parquet")
        metrics[split] = mean_scores(margins) | _lengths(after[split])
        baseline[split] = mean_scores(np.zeros(len(margins))) | _lengths(before[split])
        answers[split] = [
            Comparison(
                idx=asked.idx, prompt=asked.text, reference=asked.label["chosen"], answer=new.text, base_answer=old.text
            ).model_dump()
            for asked, new, old in zip(questions[split], after[split], before[split], strict=True)
        ]
        if unfinished := sum(not each.stopped for each in after[split] + before[split]):
            session.caveat(
                "answer length",
                f"{unfinished} of {2 * len(after[split])} answers were cut at {options.max_new_tokens} tokens, so "
                "answer_tokens is too low. Raise max_new_tokens.",
            )
    (output / ANSWERS_FILE).write_text(json.dumps(answers, indent=1))
    return {"metrics": metrics, "baseline": baseline, "predictions": {split: len(each) for split, each in rows.items()}}
