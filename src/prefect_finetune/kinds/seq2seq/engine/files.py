"""Loading an encoder-decoder model, with its prefix and its languages."""

from collections import Counter
from pathlib import Path
from typing import Any

from transformers import AutoModelForSeq2SeqLM

from prefect_finetune.engine.files import WholeFiles
from prefect_finetune.engine.texts import keep_text_as_text
from prefect_finetune.errors import InputError, suggest
from prefect_finetune.formatting import counted, listed
from prefect_finetune.keys import digest
from prefect_finetune.kinds.seq2seq import Prefixing
from prefect_finetune.kinds.seq2seq.engine.objective import Seq2SeqObjective
from prefect_finetune.kinds.seq2seq.engine.rows import Pairs, tokenise_pairs
from prefect_finetune.spec.jobs import DataJob
from prefect_finetune.spec.parameters import Prompting
from prefect_finetune.spec.references import DatasetInfo, ModelSource

_LANGUAGES = {"source_lang": "src_lang", "target_lang": "tgt_lang"}
"""The tokenizer's name for each parameter."""


class Seq2SeqFiles(WholeFiles[Pairs, Seq2SeqObjective]):
    auto_class = AutoModelForSeq2SeqLM
    peft_task = "SEQ_2_SEQ_LM"
    purpose = "a sequence-to-sequence model"
    has_language_head = True
    takes_fp16 = False

    def __init__(self, source: ModelSource, folder: Path, base: Path | None = None) -> None:
        super().__init__(source, folder, base)
        if not self.config.is_encoder_decoder:
            raise self._refusal("has no encoder and decoder. Choose one such as T5 or BART, or use finetune/instruct.")
        self._saved = self.tokenizer.init_kwargs
        """What is stored with the tokenizer."""
        self._saved.setdefault("source_prefix", "")
        self._is_multilingual = hasattr(self.tokenizer, "src_lang")
        keep_text_as_text(self.tokenizer)

    def configure(self, options: Prompting) -> None:
        self._saved["source_prefix"] = options.part(Prefixing).prefix or self._saved["source_prefix"]
        for name, own in _LANGUAGES.items():
            if self._is_multilingual:
                kept = self._saved[own] if self._saved.get("tgt_lang") else None
                self._set_language(name, getattr(options, name) or kept)
            elif getattr(options, name):
                raise InputError(f'{name}: "{self.source.name}" has no language codes. Leave it out, or set prefix.')

    def _set_language(self, name: str, code: str | None) -> None:
        """A tokenizer would take an unknown code for an unknown word, and English if it got none."""
        added = set(self.tokenizer.get_added_vocab()) - set(self.tokenizer.special_tokens_map.values())
        codes = sorted(getattr(self.tokenizer, "lang_code_to_id", None) or added)
        if code not in codes:
            problem = (
                f'has no code "{code}". {suggest(code, codes)}' if code else f"needs it, such as {listed(codes, 3)}."
            )
            raise InputError(f'{name}: "{self.source.name}" {problem}')
        setattr(self.tokenizer, _LANGUAGES[name], code)
        self._saved[_LANGUAGES[name]] = code

    @property
    def identity(self) -> str:
        return digest([super().identity, *map(self._saved.get, ["source_prefix", *_LANGUAGES.values()])])

    def tokenise(self, file: Path, info: DatasetInfo, max_length: int, folder: Path) -> dict[str, int]:
        return tokenise_pairs(file, self.tokenizer, self._saved["source_prefix"], max_length, folder)

    def rows(self, dataset: Path, tokens: Path, split: str, info: DatasetInfo) -> Pairs:
        return Pairs(tokens, split)

    def require_fit(self, job: DataJob) -> None:
        if job.options.precision == "fp16" and "t5" in self.config.model_type:
            raise InputError("precision: T5's activations overflow in fp16. Use bf16, fp32 or auto.")

    def concerns(self, counts: Counter[str]) -> dict[str, str]:
        found = {}
        tasks = (getattr(self.config, "task_specific_params", None) or {}).values()
        prefixes = [task["prefix"] for task in tasks if "prefix" in task]
        if prefixes and not (self._saved["source_prefix"] or self.source.origin == "stored"):
            found["prefix"] = f"This model knows its tasks by a prefix ({listed(prefixes)}). If one fits, set prefix."
        if rows := counts["unwritable"]:
            found["vocabulary"] = (
                f"This model cannot write some characters of {counted(rows, 'target')}, since its tokenizer lacks "
                "them. Choose another model if they matter."
            )
        if rows := counts["reshaped"]:
            found["line breaks"] = (
                f"This model cannot write the line breaks or tabs of {counted(rows, 'target')}, since its tokenizer "
                "drops them. If they matter, choose one that keeps them, such as BART or ByT5."
            )
        return found

    def _objective(self, **shared: Any) -> Seq2SeqObjective:
        settings = self.generation_config()
        if self._is_multilingual:  # a target starts with its language's code, or in the first mBART ends with it
            first, last = self.tokenizer(text_target="")["input_ids"]
            starts = first != self.tokenizer.eos_token_id
            settings.update(**{"forced_bos_token_id": first} if starts else {"decoder_start_token_id": last})
        return Seq2SeqObjective(**shared, generation_config=settings, limit=self.limit)
