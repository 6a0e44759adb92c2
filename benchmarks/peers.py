"""The usual tools, through their public APIs, on the tokens that our own run trained on."""

import json
import time
from typing import Any

import torch
import transformers as hf
from datasets import Dataset

from benchmarks.material import is_chat
from benchmarks.ours import NEW_TOKENS, Setting

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class _Clock(hf.TrainerCallback):
    began = seconds = 0.0

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.began = _now()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.seconds = _now() - self.began


def _tokens(setting: Setting) -> list[dict[str, Any]]:
    rows = json.loads((setting.folder / "tokens.json").read_text())
    if not is_chat(setting.work):
        return [row | {"labels": given["label"]} for row, given in zip(rows, setting.rows, strict=True)]
    return [
        {"input_ids": row["input_ids"], "labels": [t if a else -100 for t, a in zip(*row.values(), strict=True)]}
        for row in rows
    ]


def _arguments(setting: Setting, rows_at_once: int) -> dict[str, Any]:
    return {
        "output_dir": str(setting.folder / "peer"),
        "num_train_epochs": setting.epochs,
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


def _timed(trainer: Any, rows: list[dict[str, Any]]) -> dict[str, float]:
    trainer.add_callback(clock := _Clock())
    trainer.train()
    return {"seconds": clock.seconds, "units": sum(len(row["input_ids"]) for row in rows)}


def trainer(setting: Setting) -> dict[str, float]:
    """With the rows sorted by length, which is the most that grouping by length could achieve."""
    rows, folder = sorted(_tokens(setting), key=lambda row: -len(row["input_ids"])), setting.folder / "model"
    arguments = hf.TrainingArguments(train_sampling_strategy="sequential", **_arguments(setting, setting.batch_size))
    network, tokenizer = (
        hf.AutoModelForSequenceClassification.from_pretrained(folder),
        hf.AutoTokenizer.from_pretrained(folder),
    )
    return _timed(hf.Trainer(network, arguments, train_dataset=rows, processing_class=tokenizer), rows)


def example(setting: Setting) -> dict[str, float]:
    """The recipe of accelerate's NLP example: fp32, AdamW as it comes, each batch padded to its longest row."""
    rows, folder = _tokens(setting), setting.folder / "model"
    network = hf.AutoModelForSequenceClassification.from_pretrained(folder).to(setting.device).train()
    pad, optimizer = (
        hf.DataCollatorWithPadding(hf.AutoTokenizer.from_pretrained(folder)),
        torch.optim.AdamW(network.parameters(), 2e-5),
    )
    for _ in range(setting.epochs):
        began = _now()
        for start in range(0, len(rows), setting.batch_size):
            network(**pad(rows[start : start + setting.batch_size]).to(setting.device)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return {"seconds": _now() - began, "units": sum(len(row["input_ids"]) for row in rows)}


def trl(setting: Setting, rows_at_once: int) -> dict[str, float]:
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    rows, folder = _tokens(setting), setting.folder / "model"
    made = SFTTrainer(
        hf.AutoModelForCausalLM.from_pretrained(folder, dtype=_DTYPES[setting.precision]),
        SFTConfig(max_length=setting.max_length, **_arguments(setting, rows_at_once)),
        train_dataset=Dataset.from_list(rows),
        processing_class=hf.AutoTokenizer.from_pretrained(folder),
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
    )
    return _timed(made, rows)


def pipeline(setting: Setting, rows_at_once: int) -> dict[str, float]:
    """With loading, as our own time is."""
    inputs: list[Any]
    if chat := is_chat(setting.work):
        inputs = [[{"role": "user", "content": row["prompt"]}] for row in setting.rows]
    else:
        inputs = [{"text": row["sentence1"], "text_pair": row["sentence2"]} for row in setting.rows]
    task, folder = "text-generation" if chat else "text-classification", str(setting.folder / "model")
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False} if chat else {"truncation": True, "top_k": None}
    for part in (inputs[:2], inputs):
        began = _now()
        made = hf.pipeline(task, folder, device=setting.device, dtype=_DTYPES[setting.precision])
        made.tokenizer.padding_side = "left" if chat else "right"
        made(part, batch_size=rows_at_once, **options)
    return {"seconds": _now() - began, "units": len(inputs)}
