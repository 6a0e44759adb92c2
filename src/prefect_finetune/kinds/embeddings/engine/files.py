"""Loading a network without a head, with the pooling and the prompts that it came with."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel

from prefect_finetune.engine.files import WholeFiles
from prefect_finetune.engine.networks import Loading
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.texts import keep_text_as_text
from prefect_finetune.formatting import counted
from prefect_finetune.keys import digest
from prefect_finetune.kinds.embeddings import SearchPrompts
from prefect_finetune.kinds.embeddings.engine import modules
from prefect_finetune.kinds.embeddings.engine.objective import EmbeddingsObjective
from prefect_finetune.kinds.embeddings.engine.rows import Texts, tokenise_queries
from prefect_finetune.spec.parameters import Prompting, Recipe
from prefect_finetune.spec.references import TRAINING_FILE, DatasetInfo, ModelSource


class EmbeddingsFiles(WholeFiles[Texts, EmbeddingsObjective]):
    auto_class = AutoModel
    peft_task = "FEATURE_EXTRACTION"
    purpose = "an embedding model"
    own_files = (*modules.FILES, TRAINING_FILE)

    def __init__(self, source: ModelSource, folder: Path, base: Path | None = None) -> None:
        super().__init__(source, folder, base)
        if self.config.is_encoder_decoder:
            raise self._refusal("has an encoder and a decoder. Choose one such as all-MiniLM-L6-v2.")
        with self._explained():
            self.modules = modules.Modules.read(folder)
        keep_text_as_text(self.tokenizer)

    def configure(self, options: Prompting) -> None:
        own = options.part(SearchPrompts)
        asked = {"query": own.query_prompt, "document": own.document_prompt}
        prompts = self.modules.prompts | {name: prompt for name, prompt in asked.items() if prompt}
        self.modules = replace(self.modules, prompts=prompts)

    @property
    def identity(self) -> str:
        return digest([super().identity, self.modules.prompts, self.modules.lower_case])

    def length(self, asked: int | None, info: DatasetInfo) -> int:
        own = self.modules.max_length
        return super().length(asked or (own and min(own, self.limit)), info)

    def tokenise(self, file: Path, info: DatasetInfo, max_length: int, folder: Path) -> dict[str, int]:
        return tokenise_queries(file, self.tokenizer, self.modules, max_length, folder)

    def rows(self, dataset: Path, tokens: Path, split: str, info: DatasetInfo) -> Texts:
        return Texts(tokens, split)

    def concerns(self, counts: Counter[str]) -> dict[str, str]:
        found = {}
        if re.search(r"\be5-(small|base|large)", self.source.name) and not self.modules.prompts["query"]:
            found["prompts"] = (
                'E5 needs prompts, and its files name none. Set query_prompt="query: " and document_prompt="passage: ".'
            )
        if rows := counts["alone"]:
            found["nothing to find"] = (
                f"In {counted(rows, 'row')} the positive is the query itself, or the class has no other text in that "
                "split. Such a row is not scored."
            )
        return found

    def graph_outputs(self, outputs: Any, attention_mask: torch.Tensor) -> dict[str, torch.Tensor]:
        """An export gives the model's vector in place of BERT's `pooler_output`, which was never trained."""
        states = outputs["last_hidden_state"]
        kept = attention_mask[:, :, None].to(states.dtype)  # texts, tokens, 1
        if self.modules.pooling == "max":
            pooled = states.masked_fill(kept == 0, torch.finfo(states.dtype).min).amax(dim=1)
        else:
            if self.modules.pooling != "mean":  # padding may be on either side
                place = 1 if self.modules.pooling == "cls" else kept.sum(dim=1, keepdim=True)
                kept = kept * (kept.cumsum(dim=1) == place)
            pooled = (states * kept).sum(dim=1)  # a sum points the same way as a mean
        return {"last_hidden_state": states, "sentence_embedding": torch.nn.functional.normalize(pooled)}

    def _require(self, missing: list[str]) -> None:
        """No vector passes BERT's pooler, so its files may well lack it."""
        super()._require([name for name in missing if not name.startswith("pooler.")])

    def _objective(self, **shared: Any) -> EmbeddingsObjective:
        return EmbeddingsObjective(**shared, modules=self.modules)

    def for_training(
        self, info: DatasetInfo, recipe: Recipe, rows: Texts, loading: Loading, session: Session
    ) -> EmbeddingsObjective:
        session.note(f"Vectors come from {self.modules.pooling} pooling, with the prompts {self.modules.prompts}.")
        torch.manual_seed(recipe.seed)  # for a pooler that the files lack
        return replace(super().for_training(info, recipe, rows, loading, session), batch_size=recipe.batch_size)
