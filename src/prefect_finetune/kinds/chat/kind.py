"""Instruction tuning, as the rest of the package sees it."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import pyarrow.parquet as pq
from pydantic import Field, model_validator

from prefect_finetune.data.audit import concern, cut_finding, duplicates_finding, left_out_finding
from prefect_finetune.data.families import Content
from prefect_finetune.data.tables import dataset_of, read_columns
from prefect_finetune.errors import InputError
from prefect_finetune.kinds.base import Kind, Reader, has_architecture, read_scored, texts_section
from prefect_finetune.kinds.chat import Thinking, calls, reading
from prefect_finetune.kinds.chat.advice import chat_rules
from prefect_finetune.kinds.chat.calls import ANSWERS_FILE, CALLS_FILE, CallComparison, Comparison
from prefect_finetune.kinds.chat.general import GENERAL_FILE, Moved
from prefect_finetune.kinds.serving import MlflowModel, export_command
from prefect_finetune.scores.outcomes import Outcomes, Outputs, WeightedMean
from prefect_finetune.scores.overlap import rouge_l
from prefect_finetune.spec.exports import GGUF_FILE, MODELFILE
from prefect_finetune.spec.extras import Guarding, Replaying
from prefect_finetune.spec.forms import FinetuneParameters
from prefect_finetune.spec.parameters import Answering, Epochs, LoraRank, MaxLength, Model, Recipe, Scoring
from prefect_finetune.spec.plans import Finding
from prefect_finetune.spec.reading import ExamplesSource
from prefect_finetune.spec.records import Audit, Section
from prefect_finetune.spec.references import DatasetInfo, DatasetSchema, Figures
from prefect_finetune.spec.workload import Workload
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import fetched, read_json

_ANSWERS_SHOWN = 32
_GENERAL_SHOWN = 8
_TEMPLATE = " " * 160
"""It stands for the 40 or so tokens that a chat template adds."""


def last_messages(store: Store, evaluation: Artifact, split: str, places: list[int]) -> tuple[list[int], list[str]]:
    """Return the number and the last message of the prompts at these places of a scored split."""
    numbers, prompts = read_columns(store, dataset_of(store, evaluation)[0], f"{split}.parquet", ["idx", "prompt"])
    return [numbers[place] for place in places], [json.loads(prompts[place])[-1]["content"] for place in places]


def _answers(store: Store, evaluation: Artifact, split: str) -> list[Comparison]:
    return list(map(Comparison.model_validate, read_json(store, evaluation, ANSWERS_FILE)[split]))


def _calls(store: Store, evaluation: Artifact, split: str) -> list[CallComparison]:
    if CALLS_FILE not in evaluation.manifest.files:
        return []
    return list(map(CallComparison.model_validate, read_json(store, evaluation, CALLS_FILE)[split]))


def _moved(store: Store, evaluation: Artifact) -> Moved | None:
    if GENERAL_FILE not in evaluation.manifest.files:
        return None
    return Moved.model_validate(read_json(store, evaluation, GENERAL_FILE))


def _answers_section(key: str, description: str, answers: Sequence[Comparison]) -> Section:
    rows = {}
    for each in answers[:_ANSWERS_SHOWN]:
        texts = {"prompt": each.prompt, "before": each.base_answer, "after": each.answer, "reference": each.reference}
        rows[each.idx] = {title: text for title, text in texts.items() if text is not None}
        if not each.reference:
            del rows[each.idx]["reference"]
    return texts_section(key, description, rows)


class LanguageParameters(Replaying, Guarding, Thinking, FinetuneParameters, ExamplesSource):
    lora_lr: ClassVar[float] = 2e-4
    full_lr: ClassVar[float] = 2e-5
    model: Model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    epochs: Epochs = 1
    lr: float | None = Field(  # type: ignore[assignment]
        None,
        gt=0,
        description="The learning rate rises to this value. The default is 2e-4 for LoRA, and 2e-5 for all weights.",
    )
    max_length: MaxLength = None
    lora_rank: LoraRank = 16

    @model_validator(mode="before")
    @classmethod
    def _lr_suits_the_method(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("lr") is None:
            return values | {"lr": cls.full_lr if values.get("lora_rank") in (0, "0") else cls.lora_lr}
        return values


class InstructParameters(Answering, LanguageParameters):
    """Teach a causal language model to answer instructions or conversations, and compare it with its base."""

    reads = "instruct"


class ChatKind(Kind):
    forms: ClassVar[dict[str, type[FinetuneParameters]]] = {"instruct": InstructParameters}
    reader = Reader(reading.holds_conversations, reading.read_conversations, reading.read_prompts)
    rules = chat_rules(InstructParameters.lora_lr)
    holds = "conversations"
    column_titles = ("Prompt", "Answer")
    inputs = "prompts"
    model_noun = "a language model"
    pipeline = "text-generation"
    architectures = ("ForCausalLM", "LMHeadModel")
    generates = True
    export_format = "gguf"
    is_conversational = True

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

    def runs(self, config: dict[str, Any], folder: Path) -> bool:
        takes_images_too = "text_config" in config and has_architecture(config, ("ForConditionalGeneration",))
        return takes_images_too or super().runs(config, folder)

    def data_findings(self, audit: Audit, info: DatasetInfo) -> Iterable[Finding]:
        return [duplicates_finding(audit, info)]

    def length_findings(self, workload: Workload, info: DatasetInfo) -> Iterable[Finding]:
        if workload.windows:
            count = info.rows + sum(workload.windows.values())
            message = (
                f"{info.rows:,} documents are read whole, in {count:,} windows of up to {workload.max_length:,} tokens."
            )
            yield concern("length", message, warn=False)
        if any(split.labelled for split in info.splits.values()) and not reading.is_plain(
            info
        ):  # a prompt is never cut
            yield cut_finding(workload, info)
        if workload.left_out:
            yield left_out_finding("no room for an answer", "rows leave no room for an answer", workload, info)

    def fewest_steps(self, recipe: Recipe, info: DatasetInfo) -> int:
        """Documents give as many steps as they have windows, which are not counted yet."""
        return 0 if reading.is_plain(info) else super().fewest_steps(recipe, info)

    def remedy_for_few_steps(self, recipe: Recipe) -> str:
        return "Raise epochs, or lower batch_size. A higher lr would make it forget more."

    def _scored_answers(self, scoring: Scoring, info: DatasetInfo) -> int:
        answers = sum(min(info.splits[split].rows, scoring.answers) for split in info.held_out)
        return 2 * answers if calls.METRICS[0] in info.metrics else answers  # as many again for calls of tools

    def question(self, texts: Sequence[str], earlier: list[dict[str, Any]], system: str | None) -> dict[str, Any]:
        if not (earlier or system):
            return {"prompt": texts[0]}
        before = [{"role": "system", "content": system}]
        if earlier:
            last = earlier[-1]
            asked = last.get("messages") or [{"role": "user", "content": last["prompt"]}]
            before = [*asked, {"role": "assistant", "content": last["prediction"]}]
        return {"messages": [*before, {"role": "user", "content": texts[0]}]}

    def require_metric(self, metric: str, scoring: Scoring, info: DatasetInfo) -> None:
        if not (scoring.answers or metric in (*self.training_metrics(info), calls.ACCURACY)):
            raise InputError(f"answer_rows: {metric} needs answers, and answer_rows is 0. Raise it.")

    def training_metrics(self, info: DatasetInfo) -> list[str]:
        afterwards = ("rouge_l", calls.ACCURACY, *calls.METRICS)
        return [name for name in super().training_metrics(info) if name not in afterwards]

    def depends_on_tokenizer(self, metric: str) -> bool:
        return metric in ("loss", "perplexity")

    def outcomes(self, store: Store, evaluation: Artifact, split: str, metric: str, of_base: bool = False) -> Outcomes:
        if metric == "rouge_l":
            given = self.outputs(store, evaluation, split, of_base)
            overlap = list(map(rouge_l, given.guess, given.truth))
            return WeightedMean(given.rows, given.texts, [1] * len(overlap), overlap)
        if metric in calls.METRICS:
            rows = [each for each in _calls(store, evaluation, split) if each.scores_of(of_base)]
            right = [int(row.scores_of(of_base)[metric]) for row in rows]
            return WeightedMean([row.idx for row in rows], [row.prompt for row in rows], [1] * len(rows), right)
        if metric == calls.ACCURACY:
            places, right = read_scored(store, evaluation, split, ["row", metric], of_base)
            return WeightedMean(*last_messages(store, evaluation, split, places), [1] * len(right), right)
        places, tokens, losses = read_scored(store, evaluation, split, ["row", "tokens", "loss"], of_base)
        return WeightedMean(*last_messages(store, evaluation, split, places), tokens, losses)

    def outputs(self, store: Store, evaluation: Artifact, split: str, of_baseline: bool = False) -> Outputs:
        rows = [each for each in _answers(store, evaluation, split) if not of_baseline or each.base_answer is not None]
        written = [row.base_answer if of_baseline else row.answer for row in rows]
        return Outputs(
            [row.idx for row in rows], [row.prompt for row in rows], [row.reference for row in rows], written
        )

    def outcomes_per_byte(self, store: Store, evaluation: Artifact, split: str) -> Outcomes:
        """Rows that were cut are left out, since each tokenizer cuts at another place."""
        with fetched(store, evaluation, f"predictions/{split}.parquet") as file:
            rows = pq.read_table(file)
        if "bytes" not in rows.column_names:
            raise InputError(
                f"their tokenizers differ, and evaluation {evaluation.id} is too old to have counted bytes. "
                "Score its model again with refresh=true, or set promote_metric=rouge_l"
            )
        whole = rows.filter(rows["bytes"].to_numpy() > 0)
        places, tokens, losses, sizes = (whole[name].to_numpy() for name in ("row", "tokens", "loss", "bytes"))
        texts = last_messages(store, evaluation, split, places.tolist())
        return WeightedMean(*texts, sizes.tolist(), (tokens * losses / sizes).tolist())

    def shown_metrics(self, figures: Figures) -> dict[str, int]:
        answered = {"rouge_l": int(figures["answered_rows"] or 0)} if "rouge_l" in figures else {}
        called = {name: int(figures["called_rows"] or 0) for name in calls.METRICS if name in figures}
        return super().shown_metrics(figures) | answered | called

    def _sections_of(self, store: Store, evaluation: Artifact, split: str) -> Iterable[Section]:
        if answers := _answers(store, evaluation, split):
            yield _answers_section("answers", f"Answers before and after training, on {split}", answers)
        if wrong := [each for each in _calls(store, evaluation, split) if not all(each.scores.values())]:
            yield _answers_section("mistakes", f"Calls that went wrong, on {split}", wrong)

    def sections(self, store: Store, evaluation: Artifact) -> Iterable[Section]:
        yield from super().sections(store, evaluation)
        moved = _moved(store, evaluation)
        if moved and moved.answers:
            worst_first = sorted(moved.answers, key=lambda each: each.is_right - each.base_is_right)
            description = f"General prompts before and after training: {moved.summary}"
            yield _answers_section("forgetting", description, worst_first[:_GENERAL_SHOWN])

    def result_fields(self, store: Store, evaluation: Artifact) -> dict[str, Any]:
        moved = _moved(store, evaluation)
        return {"forgetting": moved.summary} if moved else {}

    def adapter_usage(self, labels: list[str] | None) -> str:
        # peft would take the base's settings, whose end token may not be the template's.
        return (
            "from peft import AutoPeftModelForCausalLM\nfrom transformers import GenerationConfig\n\n"
            "model = AutoPeftModelForCausalLM.from_pretrained(PATH)\n"
            "model.generation_config = GenerationConfig.from_pretrained(PATH)"
        )

    def serving_lines(self, store: Store, model: Artifact, is_adapter: bool) -> list[str]:
        merging = f"prefect-finetune pull {model.id} --merge -o merged\nvllm serve merged"
        return [
            f"With vLLM:\n\n```sh\n{merging if is_adapter else 'vllm serve PATH'}\n```",
            f"With llama.cpp or Ollama:\n\n```sh\n{export_command(model, 'gguf')}\n"
            f"llama-server --model gguf/{GGUF_FILE} --jinja\n"
            f"ollama create {model.id} -f gguf/{MODELFILE} && ollama run {model.id}\n```",
        ]

    def mlflow_model(self, store: Store, model: Artifact) -> MlflowModel:
        return MlflowModel(Path(__file__).with_name("mlflow_model.py"), defaults={"max_new_tokens": 256})
