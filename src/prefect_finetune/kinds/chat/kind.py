"""Instruction tuning, as the rest of the package sees it."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefect_finetune.data.audit import cut_finding, duplicates_finding, left_out_finding
from prefect_finetune.data.families import Content
from prefect_finetune.data.profile import Profile
from prefect_finetune.data.reader.table import Table
from prefect_finetune.data.summary import ParsedDataset
from prefect_finetune.data.tables import dataset_of, read_columns
from prefect_finetune.errors import InputError
from prefect_finetune.kinds.base import Kind
from prefect_finetune.kinds.chat import advice, calls, reading
from prefect_finetune.kinds.chat.records import ANSWERS_FILE, CALLS_FILE
from prefect_finetune.kinds.sections import texts_section
from prefect_finetune.kinds.sizing import Allowance, BaseModel
from prefect_finetune.scores.outcomes import Outcomes, Outputs, Rival, WeightedMean
from prefect_finetune.scores.overlap import rouge_l
from prefect_finetune.spec.parameters import Generation, Predicting, Scoring
from prefect_finetune.spec.plans import Finding
from prefect_finetune.spec.reading import Reading
from prefect_finetune.spec.records import Audit, Choice, Section
from prefect_finetune.spec.references import DatasetInfo, DatasetSchema, Figures
from prefect_finetune.spec.workload import Workload
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import fetched, read_json

_ANSWERS_SHOWN = 32
_TEMPLATE = " " * 160
"""It stands for the 40 or so tokens that a chat template adds."""


def last_messages(store: Store, evaluation: Artifact, split: str, places: list[int]) -> tuple[list[int], list[str]]:
    """Return the number and the last message of the prompts at these places of a scored split."""
    numbers, prompts = read_columns(store, dataset_of(store, evaluation)[0], f"{split}.parquet", ["idx", "prompt"])
    return [numbers[place] for place in places], [json.loads(prompts[place])[-1]["content"] for place in places]


class ChatKind(Kind):
    task = reading.CHAT.task
    holds, inputs, column_titles = "conversations", "prompts", ("Prompt", "Answer")
    model_noun, pipeline = "a language model", "text-generation"
    lora_lr = 2e-4
    predicting, scored_beside_base = Generation, True
    export_format, is_conversational = "gguf", True
    baseline_title, baseline_description = "base model", "the base model"

    def recognises(self, table: Table, options: Reading) -> bool:
        return reading.holds_conversations(table, options)

    def read(self, splits: dict[str, list[Table]], options: Reading, task: str | None, scratch: Path) -> ParsedDataset:
        return reading.read_conversations(splits, options, scratch)

    def read_inputs(self, tables: list[Table], options: Reading, scratch: Path) -> ParsedDataset:
        return reading.read_prompts(tables, options, scratch)

    def label_type(self, schema: DatasetSchema) -> Any:
        return pa.large_string()

    def example(self, schema: DatasetSchema, texts: list[str], label: Any) -> dict[str, Any]:
        *prompt, answer = map(calls.text_of, calls.conversation(texts[0], label))
        return {"texts": prompt, "label": answer}

    def content(self, texts: list[str], label: Any) -> Content:
        messages = calls.conversation(texts[0], label)
        said = list(map(calls.text_of, messages))
        answers = (place for place, message in enumerate(messages) if place and message["role"] == "assistant")
        return Content(texts, said[:-1], [f"{said[place - 1]}\n{said[place]}" for place in answers if said[place]])

    def read_by_a_model(self, texts: list[str], label: Any) -> list[str]:
        messages = calls.conversation(texts[0], label)
        return [*map(calls.text_of, messages), *map(json.dumps, messages[0].get("tools", ())), _TEMPLATE]

    def advise(self, profile: Profile, allowance: Allowance, given: BaseModel | None) -> list[Choice]:
        return advice.advise(profile, allowance, given, self.lora_lr)

    def runs(self, config: dict[str, Any], folder: Path) -> bool:
        endings: tuple[str, ...] = ("ForCausalLM", "LMHeadModel")
        if "text_config" in config:  # it takes images too, as Gemma 3 does
            endings += ("ForConditionalGeneration",)
        return any(name.endswith(endings) for name in config.get("architectures") or ())

    def data_findings(self, audit: Audit, info: DatasetInfo) -> Iterable[Finding]:
        return [duplicates_finding(audit, info)]

    def length_findings(self, workload: Workload, info: DatasetInfo) -> Iterable[Finding]:
        if any(split.labelled for split in info.splits.values()):  # a prompt is never cut
            yield cut_finding(workload, info)
        if workload.left_out:
            yield left_out_finding("no room for an answer", "rows leave no room for an answer", workload, info)

    def generated_tokens(self, options: Scoring | Predicting, info: DatasetInfo) -> int:
        if isinstance(options, Predicting):
            return info.rows * options.samples * options.max_new_tokens
        answers = sum(min(info.splits[split].rows, options.answers) for split in info.held_out)
        return answers * options.answer_tokens * (1 + (calls.METRICS[0] in info.metrics))

    def question(self, texts: Sequence[str], earlier: list[dict[str, Any]], system: str | None) -> dict[str, Any]:
        if not (earlier or system):
            return {"prompt": texts[0]}
        before = [{"role": "system", "content": system}]
        for last in earlier[-1:]:
            asked = last.get("messages") or [{"role": "user", "content": last["prompt"]}]
            before = [*asked, {"role": "assistant", "content": last["prediction"]}]
        return {"messages": [*before, {"role": "user", "content": texts[0]}]}

    def require_metric(self, metric: str, scoring: Scoring, info: DatasetInfo) -> None:
        if not (scoring.answers or metric in self.training_metrics(info)):
            raise InputError(f"answer_rows: {metric} needs answers, and answer_rows is 0. Raise it.")

    def training_metrics(self, info: DatasetInfo) -> list[str]:
        return [name for name in super().training_metrics(info) if name not in ("rouge_l", *calls.METRICS)]

    def depends_on_tokenizer(self, metric: str) -> bool:
        return metric in ("loss", "perplexity")

    def outcomes(self, store: Store, evaluation: Artifact, split: str, metric: str, of_base: bool = False) -> Outcomes:
        if metric == "rouge_l":
            given = self.outputs(store, evaluation, split, of_base)
            overlap = list(map(rouge_l, given.guess, given.truth))
            return WeightedMean(given.rows, given.texts, [1] * len(overlap), overlap)
        if metric in calls.METRICS:
            key, tried = "base_scores" if of_base else "scores", read_json(store, evaluation, CALLS_FILE)[split]
            rows = [each for each in tried if each[key]]
            right = [int(row[key][metric]) for row in rows]
            return WeightedMean([row["idx"] for row in rows], [row["prompt"] for row in rows], [1] * len(rows), right)
        file = f"{'baseline' if of_base else 'predictions'}/{split}.parquet"
        places, tokens, losses = read_columns(store, evaluation, file, ["row", "tokens", "loss"])
        return WeightedMean(*last_messages(store, evaluation, split, places), tokens, losses)

    def outputs(self, store: Store, evaluation: Artifact, split: str, of_baseline: bool = False) -> Outputs:
        answers, output = read_json(store, evaluation, ANSWERS_FILE)[split], "base_answer" if of_baseline else "answer"
        answers = [each for each in answers if each[output] is not None]
        return Outputs(*([each[name] for each in answers] for name in ("idx", "prompt", "reference", output)))

    def outcomes_per_byte(self, store: Store, evaluation: Artifact, split: str) -> Outcomes:
        """Rows that were cut are left out, since each tokenizer cuts at another place."""
        with fetched(store, evaluation, f"predictions/{split}.parquet") as file:
            if "bytes" not in (rows := pq.read_table(file)).column_names:
                raise InputError(
                    f"their tokenizers differ, and evaluation {evaluation.id} is too old to have counted bytes. "
                    "Score its model again with refresh=true, or set promote_metric=rouge_l"
                )
        whole = rows.filter(rows["bytes"].to_numpy() > 0)
        places, tokens, losses, sizes = (whole[name].to_numpy() for name in ("row", "tokens", "loss", "bytes"))
        texts = last_messages(store, evaluation, split, places.tolist())
        return WeightedMean(*texts, sizes.tolist(), (tokens * losses / sizes).tolist())

    def base(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Rival:
        return Rival("its base model", self.outcomes(store, evaluation, split, metric, of_base=True))

    def shown_metrics(self, figures: Figures) -> dict[str, int]:
        answered = {"rouge_l": int(figures["answered_rows"] or 0)} if "rouge_l" in figures else {}
        called = {name: int(figures["called_rows"] or 0) for name in calls.METRICS if name in figures}
        return super().shown_metrics(figures) | answered | called

    def sections(self, store: Store, evaluation: Artifact) -> Iterable[Section]:
        titles = {"prompt": "prompt", "base_answer": "before", "answer": "after", "reference": "reference"}

        def section(key: str, description: str, answers: list[dict[str, Any]]) -> list[Section]:
            rows = {
                each["idx"]: {title: each[name] for name, title in titles.items() if each[name] is not None}
                for each in answers[:_ANSWERS_SHOWN]
            }
            return [texts_section(key, description, rows)] if rows else []

        for split, answers in list(read_json(store, evaluation, ANSWERS_FILE).items())[:1]:
            yield from section("answers", f"Answers before and after training, on {split}", answers)
            if CALLS_FILE in evaluation.manifest.files:
                wrong = [
                    each for each in read_json(store, evaluation, CALLS_FILE)[split] if not all(each["scores"].values())
                ]
                yield from section("mistakes", f"Calls that went wrong, on {split}", wrong)

    def adapter_usage(self, labels: list[str] | None) -> str:
        # peft would take the base's settings, whose end token may not be the template's.
        return (
            "from peft import AutoPeftModelForCausalLM\nfrom transformers import GenerationConfig\n\n"
            "model = AutoPeftModelForCausalLM.from_pretrained(PATH)\n"
            "model.generation_config = GenerationConfig.from_pretrained(PATH)"
        )


KIND = ChatKind()
