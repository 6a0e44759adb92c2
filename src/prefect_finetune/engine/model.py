"""Loading a model with a head that fits the data, and exporting it for plain transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from prefect_finetune.engine import labels
from prefect_finetune.engine.objective import problem_type
from prefect_finetune.engine.session import Session
from prefect_finetune.errors import InputError
from prefect_finetune.spec.parameters import Recipe, Scoring
from prefect_finetune.spec.references import OWN_TASK, DatasetInfo, ModelSource, Objective

# transformers marks "no limit" with a huge number.
_NO_LIMIT = 1_000_000


@dataclass
class Classifier:
    network: Any
    tokenizer: Any
    max_length: int
    outputs: list[int]
    """For each of the data's labels, the network's output that stands for it."""
    shift: float = 0.0
    scale: float = 1.0

    def read(self, logits: torch.Tensor) -> torch.Tensor:
        """The network's outputs, in the data's order and units."""
        return logits[:, self.outputs].float() * self.scale + self.shift

    @torch.no_grad()
    def standardise(self, targets: NDArray[Any], head_is_trained: bool) -> None:
        """Let the network work in standard units: at a fine-tuning's rate, it would never reach 250,000."""
        layer = _output_layer(self.network, 1)
        self.shift = 0.0 if layer.bias is None else float(targets.mean())
        self.scale = float(np.sqrt(np.mean((targets - self.shift) ** 2))) or 1.0
        if head_is_trained:
            _transform(layer, 1 / self.scale, -self.shift / self.scale)

    @torch.no_grad()
    def export(self, folder: Path) -> None:
        if (self.shift, self.scale) != (0, 1):
            _transform(_output_layer(self.network, 1), self.scale, self.shift)
            self.shift, self.scale = 0.0, 1.0
        # With this, `truncation=True` in plain transformers cuts rows where training did.
        self.tokenizer.model_max_length = self.max_length
        self.network.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


class ModelFiles:
    """A model's folder. Opening it reads the configuration and the tokenizer, and no weights."""

    def __init__(self, source: ModelSource, folder: Path) -> None:
        self.source = source
        self.folder = folder
        self._trust: dict[str, Any] = {"trust_remote_code": source.trust_remote_code}
        with self._explained():
            self.config = AutoConfig.from_pretrained(folder, **self._trust)
            self.tokenizer = AutoTokenizer.from_pretrained(folder, **self._trust)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_tokens):
            raise self._refusal("has no tokenizer files. Save its tokenizer beside it.")
        self._settle_padding()

    def _refusal(self, problem: str) -> InputError:
        return InputError(f'model: "{self.source.name}" {problem}')

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnpicklingError as error:
            raise self._refusal(
                "cannot be loaded: its weights are a pickle that holds more than tensors. Use a safetensors copy."
            ) from error
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            if "trust_remote_code" in str(error):
                raise self._refusal(
                    "needs its own Python code, which is not run by default. "
                    "Read that code, then set trust_remote_code=true."
                ) from error
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise self._refusal(
                f"cannot be loaded as a text classifier: {cause}. Check its files or choose another."
            ) from error

    def _settle_padding(self) -> None:
        if self.tokenizer.pad_token is None:
            if self.tokenizer.eos_token is None:
                raise self._refusal("has neither a padding nor an end token. Add one to its tokenizer.")
            self.tokenizer.pad_token = self.tokenizer.eos_token
        # Decoders find a row's last token by this id.
        self.config.pad_token_id = self.tokenizer.pad_token_id
        # Padding on the left shifts positions, so a row's output would depend on its neighbours' lengths.
        # Only models that read the last position (XLNet) need it.
        if getattr(self.config, "summary_type", None) != "last":
            self.tokenizer.padding_side = "right"

    @property
    def head_labels(self) -> list[str] | None:
        """The names of the outputs, if the weights come with a classification head."""
        if not any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ()):
            return None
        return [str(self.config.id2label[index]) for index in range(self.config.num_labels)]

    @cached_property
    def _skeleton(self) -> Any:
        """The model without weights, which also proves that it can be built."""
        with self._explained(), torch.device("meta"):
            return AutoModelForSequenceClassification.from_config(self.config, **self._trust)

    def count_parameters(self, embeddings: bool) -> int:
        return int(self._skeleton.num_parameters(exclude_embeddings=not embeddings))

    def length(self, asked: int | None, objective: Objective) -> int:
        """The row length to use."""
        limit = getattr(self.config, "max_position_embeddings", None) or -1
        limit = limit if limit > 0 else _NO_LIMIT
        positions = getattr(getattr(self._skeleton.base_model, "embeddings", None), "position_embeddings", None)
        if (reserved := getattr(positions, "padding_idx", None)) is not None:
            limit -= reserved + 1  # RoBERTa's positions start after its padding index
        if asked is None:
            return int(min(limit, self.tokenizer.model_max_length))
        if asked > limit:
            raise InputError(f'max_length: "{self.source.name}" reads at most {limit} tokens. Lower it.')
        texts = len(objective.text_columns)
        if asked < (least := self.tokenizer.num_special_tokens_to_add(pair=texts > 1) + texts):
            raise InputError(f"max_length: {asked} leaves no room for text. Raise it to at least {least}.")
        return asked

    def widened(self, info: DatasetInfo, scoring: Scoring) -> DatasetInfo:
        """A user's file need not hold every class that the model knows."""
        if info.task != OWN_TASK or not info.labels or not self.head_labels:
            return info
        if self.config.problem_type == "regression":
            raise self._refusal("gives a number, and the data was read as classes. Set kind=regression.")
        wider = labels.widen(info.labels, scoring.model_labels or self.head_labels)
        multi = info.multi_label or self.config.problem_type == "multi_label_classification"
        if multi != info.multi_label:
            raise self._refusal("gives each row several labels, and the data gives one. Set kind=multilabel.")
        # A binary F1 is that of the second label, which means nothing once labels have been added.
        metrics = [name for name in info.metrics if name != "f1" or wider == info.labels]
        return info.model_copy(update={"labels": wider, "metrics": metrics})

    def outputs_for(self, objective: Objective, scoring: Scoring) -> list[int]:
        return labels.require_match(self.source.name, self.head_labels, scoring.model_labels, objective.labels)

    def _network(self) -> tuple[Any, list[str]]:
        """The network in fp32, and the names of the weights that its files did not supply."""
        with self._explained():
            network, report = AutoModelForSequenceClassification.from_pretrained(
                self.folder,
                config=self.config,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                weights_only=True,
                **self._trust,
            )
        return network, sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])

    def _require(self, missing: list[str]) -> None:
        if missing:
            raise self._refusal(
                f"lacks {len(missing)} of its weights, such as {missing[0]}. "
                "Check that its config.json belongs to its weights."
            )

    def for_scoring(self, objective: Objective, scoring: Scoring) -> Classifier:
        outputs = self.outputs_for(objective, scoring)
        max_length = self.length(scoring.max_length or self.source.max_length, objective)
        network, missing = self._network()
        self._require(missing)
        return Classifier(network, self.tokenizer, max_length, outputs)

    def for_training(self, objective: Objective, recipe: Recipe, targets: NDArray[Any], session: Session) -> Classifier:
        max_length = self.length(recipe.max_length, objective)
        old = self.head_labels
        kept = labels.match(old, objective.labels) if old else None
        names = objective.labels or ["score"]
        outputs = kept or list(range(len(names)))
        self.config.id2label = dict(sorted(zip(outputs, names, strict=True)))
        self.config.label2id = dict(zip(names, outputs, strict=True))
        self.config.problem_type = problem_type(objective)
        if recipe.dropout is not None:
            _set_dropout(self.config, recipe.dropout)

        torch.manual_seed(recipe.seed)  # a new head is the same on every rank, whatever their number
        network, missing = self._network()
        body = f"{network.base_model_prefix}."
        self._require([name for name in missing if kept or (name.startswith(body) and "pooler" not in name)])
        if kept:
            session.note(f"Keeping the model's head, matched by name: {self.config.id2label}.")
        elif old:
            session.warn(f"The model's labels ({', '.join(old)}) are not the data's, so it gets a new head.")
            _renew_output_layer(network, len(names))
        model = Classifier(network, self.tokenizer, max_length, outputs)
        if objective.task == OWN_TASK and objective.labels is None:
            model.standardise(targets, head_is_trained=bool(kept))
        return model


def _set_dropout(config: Any, rate: float) -> None:
    for name, value in config.to_dict().items():
        if ("dropout" in name or name.endswith("pdrop")) and type(value) in (int, float):
            setattr(config, name, rate)


def _output_layer(network: Any, outputs: int) -> Any:
    body = set(network.base_model.modules())
    layers = [layer for layer in network.modules() if isinstance(layer, torch.nn.Linear) and layer not in body]
    return next(layer for layer in reversed(layers) if layer.out_features == outputs)


def _transform(layer: Any, scale: float, shift: float) -> None:
    layer.weight.mul_(scale)
    if layer.bias is not None:
        layer.bias.mul_(scale).add_(shift)


def _renew_output_layer(network: Any, outputs: int) -> None:
    layer = _output_layer(network, outputs)
    torch.nn.init.normal_(layer.weight, std=getattr(network.config, "initializer_range", 0.02))
    if layer.bias is not None:
        torch.nn.init.zeros_(layer.bias)
