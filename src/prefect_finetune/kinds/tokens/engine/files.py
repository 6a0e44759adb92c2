"""Loading a model with a head that has a tag for each output."""

from collections import Counter
from pathlib import Path

import numpy as np
from transformers import AutoModelForTokenClassification

from prefect_finetune.engine.heads import HeadedFiles
from prefect_finetune.engine.networks import Loading
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.texts import keep_text_as_text
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import listed
from prefect_finetune.kinds.tokens.engine.objective import TokensObjective
from prefect_finetune.kinds.tokens.engine.rows import Windows, tokenise_entities
from prefect_finetune.kinds.tokens.tags import Tag, parse_tag
from prefect_finetune.spec.jobs import DataJob, EvaluateJob, TrainJob
from prefect_finetune.spec.parameters import Recipe, Scoring
from prefect_finetune.spec.references import DatasetInfo, ModelSource


def _tags(names: list[str], types: list[str]) -> list[Tag]:
    """Read the names of a head's outputs. A type that the data has too takes the data's spelling."""
    spellings = {each.casefold(): each for each in types}
    tags = (parse_tag(name, in_runs="O" in names) for name in names)
    return [(place, spellings.get(label.casefold(), label)) for place, label in tags]


class TokensFiles(HeadedFiles[Windows]):
    auto_class = AutoModelForTokenClassification
    peft_task = "TOKEN_CLS"
    purpose = "an entity tagger"
    architecture = "ForTokenClassification"

    def __init__(self, source: ModelSource, folder: Path, base: Path | None = None) -> None:
        super().__init__(source, folder, base)
        if not self.tokenizer.is_fast:
            raise self._refusal("needs a tokenizer.json, to tell each token's characters. Save one beside it.")
        keep_text_as_text(self.tokenizer)

    def tokenise(self, file: Path, info: DatasetInfo, max_length: int, folder: Path) -> dict[str, int]:
        return tokenise_entities(file, info, self.tokenizer, max_length, folder)

    def rows(self, dataset: Path, tokens: Path, split: str, info: DatasetInfo) -> Windows:
        return Windows(dataset, tokens, split, info)

    def concerns(self, counts: Counter[str]) -> dict[str, str]:
        if not counts["misaligned"]:
            return {}
        return {
            "entity edges": f"{counts['misaligned']:,} of {counts['entities']:,} entities start or end within a word "
            "or a token, so this model cannot mark them exactly. They count as missed. Check their offsets."
        }

    def own_tags(self, job: DataJob) -> list[Tag]:
        """Return what the outputs of the model as it is mean."""
        own = self.head_labels
        if not own:
            raise self._refusal("has no head that tags tokens. Fine-tune it first.")
        names = job.options.part(Scoring).model_labels or own
        types = job.dataset.info.labels or []
        if len(names) != len(own):
            raise InputError(f"model_labels: give {len(own)} tags, one for each of the model's outputs.")
        tags = _tags(names, types)
        is_older = isinstance(job, EvaluateJob) and job.lacks_labels
        if types and not is_older and not {label for _, label in tags} & set(types):
            raise self._refusal(
                f"has the tags {listed(names)}, and the data has the types {listed(types)}. "
                "Set model_labels to the data's tags, in the order of the model's outputs."
            )
        return tags

    def require_fit(self, job: DataJob) -> None:
        if not isinstance(job, TrainJob):
            self.own_tags(job)

    def for_running(self, job: DataJob, max_length: int, strategy: Strategy) -> TokensObjective:
        tags = self.own_tags(job)
        network, adapter = self.placed_network(strategy)
        return TokensObjective(
            network=network, tokenizer=self.tokenizer, max_length=max_length, adapter=adapter, tags=tags
        )

    def set_dropout(self, rate: float | None) -> None:
        super().set_dropout(rate)
        if rate is not None:
            self.config.classifier_dropout = rate  # a decoder's configuration lacks it, and its head then takes 0.1

    def for_training(
        self, info: DatasetInfo, recipe: Recipe, rows: Windows, loading: Loading, session: Session
    ) -> TokensObjective:
        types = info.labels or []
        old = self.head_labels or []
        wanted = _tags(["O", *(f"{place}-{label}" for label in types for place in "BI")], types)
        keeps_head = sorted(_tags(old, types)) == sorted(wanted)
        tags = _tags(old, types) if keeps_head else wanted
        names = ["-".join(filter(None, tag)) for tag in tags]
        network, adapter = self.headed_network(names, keeps_head, recipe, loading)
        if keeps_head:
            session.note("Keeping the model's head, matched by name.")
        elif old:
            session.warn(f"The model's tags ({', '.join(old)}) are not the data's, so it gets a new head.")
        return TokensObjective(
            network=network,
            tokenizer=self.tokenizer,
            max_length=self.length(recipe.max_length, info),
            adapter=adapter,
            tags=tags,
            outputs=np.array(list(map(tags.index, wanted))),
        )
