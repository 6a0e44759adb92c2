"""The usual tools through their public APIs. Each function returns its seconds, loading included."""

import json
import time
from typing import Any

import torch
import transformers as hf
import trl
from datasets import Dataset
from peft import LoraConfig

from benchmarks.material import is_chat
from benchmarks.ours import NEW_TOKENS, Setting

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _tokens(setting: Setting) -> list[dict[str, Any]]:
    """Return the tokens that our run trained on, sorted, which is the most that grouping by length could achieve."""
    rows = json.loads((setting.folder / "tokens.json").read_text())
    for row, given in zip(rows, setting.rows, strict=True):
        marks = zip(row["input_ids"], row.pop("answers", ()), strict=False)
        row["labels"] = [token if own else -100 for token, own in marks] if is_chat(setting.work) else given["label"]
    return sorted(rows, key=lambda row: -len(row["input_ids"]))


def _arguments(setting: Setting, rows_at_once: int) -> dict[str, Any]:
    return {
        "output_dir": str(setting.folder / "peer"),
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": rows_at_once,
        "gradient_accumulation_steps": setting.batch_size // rows_at_once,
        "learning_rate": 2e-5,
        "optim": "adamw_torch_fused",
        "bf16": setting.precision == "bf16",
        "use_cpu": setting.device == "cpu",
        "gradient_checkpointing": False,
        "logging_nan_inf_filter": False,  # which would wait for the GPU in every step
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def trainer(setting: Setting, **options: Any) -> float:
    rows, folder, began = _tokens(setting), setting.folder / "model", now()
    network = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    arguments = hf.TrainingArguments(**_arguments(setting, setting.batch_size), **options)
    hf.Trainer(network, arguments, None, rows, processing_class=hf.AutoTokenizer.from_pretrained(folder)).train()
    return now() - began


def _with_lora(trainer: Any, arguments: Any, setting: Setting, rows: list[dict[str, Any]]) -> float:
    folder, began = setting.folder / "model", now()
    trainer(
        hf.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[setting.precision]),
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=hf.AutoTokenizer.from_pretrained(folder),
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
    ).train()
    return now() - began


def sft(setting: Setting, rows_at_once: int, **options: Any) -> float:
    arguments = trl.SFTConfig(max_length=None, **_arguments(setting, rows_at_once), **options)
    return _with_lora(trl.SFTTrainer, arguments, setting, _tokens(setting))


def dpo(setting: Setting, rows_at_once: int, **options: Any) -> float:
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    given = sorted(setting.rows, key=lambda row: -len(str(row)))
    rows = [{name: [{"role": role, "content": row[name]}] for name, role in roles.items()} for row in given]
    arguments = trl.DPOConfig(max_length=setting.max_length, **_arguments(setting, rows_at_once), **options)
    return _with_lora(trl.DPOTrainer, arguments, setting, rows)


def pipeline(setting: Setting, rows_at_once: int, torch_compile: bool = False) -> float:
    inputs: list[Any]
    if chat := is_chat(setting.work):
        inputs = [[{"role": "user", "content": row["prompt"]}] for row in setting.rows]
    else:
        inputs = [{"text": row["sentence1"], "text_pair": row["sentence2"]} for row in setting.rows]
    task, began = "text-generation" if chat else "text-classification", now()
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False} if chat else {"truncation": True, "top_k": None}
    made = hf.pipeline(task, str(setting.folder / "model"), device=setting.device, dtype=DTYPES[setting.precision])
    made.tokenizer.padding_side = "left" if chat else "right"
    if torch_compile:
        made.model.compile(dynamic=True)
    made(sorted(inputs, key=lambda row: -len(str(row))), batch_size=rows_at_once, **options)
    return now() - began
