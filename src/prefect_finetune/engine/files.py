"""A model's folder. Opening it reads the configuration and the tokenizer, and no weights."""

import copy
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.initialization import no_init_weights

from prefect_finetune.engine import lora, mapped, quantization
from prefect_finetune.engine.networks import Loading, is_within, towers_of, untie, weight_names
from prefect_finetune.engine.objective import Objective, R
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.tokens import Tokens
from prefect_finetune.errors import InputError
from prefect_finetune.keys import digest
from prefect_finetune.spec.jobs import DataJob
from prefect_finetune.spec.parameters import Prompting, Recipe
from prefect_finetune.spec.references import TRAINING_FILE, DatasetInfo, ModelSource
from prefect_finetune.spec.workload import Workload

if TYPE_CHECKING:
    from prefect_finetune.engine.inputs import Inputs

# transformers marks "no limit" with a huge number.
_NO_LIMIT = 1_000_000
_LIMIT_NAMES = ("max_position_embeddings", "max_encoder_position_embeddings", "max_seq_len")
_PLACEHOLDER_TOKENS = 2
"""Where a tokenizer's files are missing, transformers may build one with so many tokens besides the special ones."""
_SAVE_TOKENIZER = "Save its tokenizer beside it, with save_pretrained."
_EXPANDED = ("mxfp4", "fp8")
"""Weights that are stored in these formats have no backward pass, so they are loaded as ordinary ones."""


def _without_idle_settings(settings: dict[str, Any]) -> Any:
    """transformers refuses to save settings that have no effect, such as a length penalty without beams."""
    switches = ["do_sample", "num_beams", "return_dict_in_generate"]
    kept = {name: settings[name] for name in switches if name in settings}
    for name, value in settings.items():
        with suppress(ValueError):
            GenerationConfig(**kept | {name: value}).validate(strict=True)
            kept[name] = value
    return GenerationConfig(**kept)


class ModelFiles(ABC, Generic[R]):
    auto_class: ClassVar[Any]
    peft_task: ClassVar[str]
    purpose: ClassVar[str]
    has_language_head: ClassVar[bool] = False
    """Whether the network gives logits for a vocabulary."""
    takes_fp16: ClassVar[bool] = True
    """Whether precision=auto may choose it."""
    own_files: ClassVar[tuple[str, ...]] = ("generation_config.json", TRAINING_FILE)
    """What belongs to a model besides its weights, its configuration and its tokenizer."""

    def __init__(self, source: ModelSource, folder: Path, base: Path | None = None) -> None:
        """`base` is the folder of an adapter's base model."""
        self.source = source
        self.folder = folder
        self.loaded: tuple[Any, Any] | None = None
        """A network and its adapter that run in place of what the files hold."""
        self._weights = base or folder
        self._trust: dict[str, Any] = {"trust_remote_code": source.trust_remote_code}
        with self._explained():
            configured = folder if (folder / "config.json").exists() else self._weights
            self.config = AutoConfig.from_pretrained(configured, **self._trust)
        self.tokenizer = self._load_tokenizer()
        self.is_quantized = self._read_quantization()
        if self.tokenizer.pad_token is None or self.tokenizer.pad_token_id >= self.vocabulary:
            if self.tokenizer.eos_token is None:
                raise self._refusal("has neither a padding nor an end token with an embedding. Add one to it.")
            self.tokenizer.pad_token = self.tokenizer.eos_token

    def _load_tokenizer(self) -> Any:
        with self._explained(remedy=_SAVE_TOKENIZER):
            tokenizer = AutoTokenizer.from_pretrained(self.folder, **self._trust)
        if len(tokenizer) - len(tokenizer.get_added_vocab()) <= _PLACEHOLDER_TOKENS:
            raise self._refusal(f"has a tokenizer with no vocabulary. {_SAVE_TOKENIZER}")
        return tokenizer

    def _read_quantization(self) -> bool:
        """Whether the weights stay quantised once they are loaded."""
        settings = getattr(self.config, "quantization_config", None)
        if not settings:
            return False
        settings = {"quant_method": "bitsandbytes"} | settings  # the first such files name none
        expanded = settings["quant_method"] in _EXPANDED
        self.config.quantization_config = settings | {"dequantize": True} if expanded else settings
        return not expanded

    @property
    def vocabulary(self) -> int:
        """How many tokens have an embedding."""
        return int(getattr(self.config.get_text_config(), "vocab_size", None) or len(self.tokenizer))

    def require_embeddings(self, tokens: Tokens) -> None:
        highest = tokens.highest_id
        if highest >= self.vocabulary:
            raise self._refusal(
                f'has no embedding for "{self.tokenizer.convert_ids_to_tokens(highest)}", which its tokenizer makes '
                "of these rows. Call resize_token_embeddings on it and save it again, or use its original tokenizer."
            )

    def treat_as_merged(self) -> None:
        """Check an adapter as training will find it: merged with its base into ordinary weights."""
        self.source = self.source.model_copy(update={"adapter": False})
        self.is_quantized = False

    def require_trainable(self, recipe: Recipe) -> None:
        if not self.is_quantized:
            return
        method = self.config.quantization_config["quant_method"]
        if method != "bitsandbytes":
            raise self._refusal(f"is quantised with {method}, which cannot be trained here. Choose its original.")
        if not recipe.lora_rank:
            raise self._refusal("is already quantised, so only an adapter can be trained. Set lora_rank, such as 16.")

    def _refusal(self, problem: str) -> InputError:
        return InputError(f'model: "{self.source.name}" {problem}')

    @contextmanager
    def _explained(self, remedy: str = "Check its files or choose another.") -> Iterator[None]:
        try:
            yield
        except UnpicklingError as error:
            raise self._refusal(
                "cannot be loaded: its weights are a pickle that holds more than tensors. Use a safetensors copy."
            ) from error
        except (OSError, ValueError, TypeError, ImportError, SafetensorError) as error:
            if "trust_remote_code" in str(error):
                raise self._refusal(
                    "needs its own Python code, which is not run by default. "
                    "Read that code, then set trust_remote_code=true."
                ) from error
            cause = str(error).strip().partition("\n")[0].rstrip(".: ")
            raise self._refusal(f"cannot be loaded as {self.purpose}: {cause}. {remedy}") from error

    @cached_property
    def skeleton(self) -> Any:
        """The network without weights, which also proves that it can be built."""
        with self._explained(), torch.device("meta"):
            return self.auto_class.from_config(self.config, **self._trust)

    @property
    def limit(self) -> int:
        """The most tokens that the network can read."""
        text = self.config.get_text_config()
        limit = next(filter(None, (getattr(text, name, None) for name in _LIMIT_NAMES)), -1)
        positions = getattr(getattr(self.skeleton.base_model, "embeddings", None), "position_embeddings", None)
        reserved = getattr(positions, "padding_idx", None)  # RoBERTa's positions start after its padding index
        return int(limit if limit > 0 else _NO_LIMIT) - (0 if reserved is None else int(reserved) + 1)

    def length(self, asked: int | None, info: DatasetInfo) -> int:
        """The row length to use."""
        if asked is not None and asked > self.limit:
            raise InputError(f'max_length: "{self.source.name}" reads at most {self.limit} tokens. Lower it.')
        return asked or int(min(self.limit, self.tokenizer.model_max_length))

    @property
    def identity(self) -> str:
        """A digest of the tokenizer. It is the same for a base model and for those trained from it."""
        tokenizer = self.tokenizer
        if not tokenizer.is_fast:
            return self.source.version
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        settings = [tokenizer.truncation_side, tokenizer.model_input_names, tokenizer.split_special_tokens]
        return digest([type(tokenizer).__name__, rules, settings])

    @abstractmethod
    def tokenise(self, file: Path, info: DatasetInfo, max_length: int, folder: Path) -> dict[str, int]:
        """Write the tokens of one split's file, and return their counts."""

    @abstractmethod
    def rows(self, dataset: Path, tokens: Path, split: str, info: DatasetInfo) -> R: ...

    def require_fit(self, job: DataJob) -> None:
        """Refuse a job that this model cannot do."""

    @abstractmethod
    def for_training(
        self, info: DatasetInfo, recipe: Recipe, rows: R, loading: Loading, session: Session
    ) -> Objective[R]:
        """`rows` are the training rows."""

    @abstractmethod
    def for_running(self, job: DataJob, max_length: int, strategy: Strategy) -> Objective[R]:
        """The model as it is stored, on the devices."""

    def trained_head(self, network: Any) -> list[str]:
        """The modules that are trained whole, and stored, beside an adapter."""
        return []

    def generation_config(self) -> Any:
        file = self.folder / "generation_config.json"
        if file.exists():
            with self._explained():
                return _without_idle_settings(json.loads(file.read_bytes()))
        return _without_idle_settings(GenerationConfig.from_model_config(self.config).to_diff_dict())

    def concerns(self, counts: Counter[str]) -> dict[str, str]:
        """Return warnings for the plan, by the name of the check. `counts` are the sums of those from `tokenise`."""
        return {}

    def take_teacher(self, teacher: Self) -> None:
        """Take the files of the job's teacher, or refuse them."""
        raise InputError(f"it does not apply to {self.purpose}. Leave it out.")

    def try_extras(self, inputs: "Inputs") -> None:
        """Raise what the user's own code would raise on a node."""

    def with_its_own_work(self, workload: Workload, job: DataJob) -> Workload:
        """Add what the objective computes besides the stored rows."""
        return workload

    def configure(self, options: Prompting) -> None:
        """Take the options that change how rows are tokenised."""

    def set_dropout(self, rate: float | None) -> None:
        """LayerDrop is always off: ranks that skipped different layers would wait for each other's weights."""
        for config in (self.config, self.config.get_text_config()):
            for name, value in config.to_dict().items():
                if name.endswith("layerdrop") and value:
                    setattr(config, name, 0.0)
                elif rate is not None and ("dropout" in name or name.endswith("pdrop")) and type(value) in (int, float):
                    setattr(config, name, rate)

    def _network(self, loading: Loading) -> tuple[Any, list[str]]:
        """The network, and the names of the weights that its files did not supply."""
        if loading.mapped and (found := self._mapped_network(loading)):
            return found
        if loading.empty:
            config = copy.deepcopy(self.config)
            vars(config).pop("quantization_config", None)
            with no_init_weights():
                network = self.auto_class.from_config(config, dtype=loading.dtype, **self._trust)
            network.tie_weights()
            return network, []
        options: dict[str, Any] = {}
        if loading.device or loading.quantized or self.is_quantized:  # unasked, bitsandbytes takes the first GPU
            options["device_map"] = {"": loading.device or "cpu"}
        if loading.quantized and not self.is_quantized:
            options["quantization_config"] = quantization.nf4(self.skeleton, loading.dtype)
        with self._explained():
            network, report = self.auto_class.from_pretrained(
                self._weights,
                config=self.config,
                dtype=loading.dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                weights_only=True,
                **options,
                **self._trust,
            )
        for layer in network.modules():
            if hasattr(layer, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack it for inference, for good
                layer.support_avx512bf16_for_cpu = False
            if hasattr(layer, "compute_type_is_set"):  # and would compute in the type that the files name
                layer.compute_dtype = loading.dtype
        return network, sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])

    def _mapped_network(self, loading: Loading) -> tuple[Any, list[str]] | None:
        """The same with weights that have not been read yet, or None if they have to be."""
        if loading.quantized or self.is_quantized:
            return None
        with self._explained():
            stored = mapped.unconverted_dtype(self.skeleton, self._weights)
        # A new head or adapter would be drawn in the files' type, and so start elsewhere than in a single process.
        gets_new_weights = loading.frozen or self.trained_head(self.skeleton)
        if stored is None or (stored != loading.dtype and gets_new_weights):
            return None
        loaded, missing = self._network(Loading(stored))
        network = loaded if stored == loading.dtype else self._network(Loading(loading.dtype, empty=True))[0]
        untie(network, weight_names(loaded))
        mapped.mark(network, without=[*missing, *self.trained_head(network)])
        if network is not loaded:
            mapped.fill(network, loaded)
        return network, missing

    def _require(self, missing: list[str]) -> None:
        if missing:
            raise self._refusal(
                f"lacks {len(missing)} of its weights, such as {missing[0]}. "
                "Check that its config.json belongs to its weights."
            )

    def _new_adapter(self, network: Any, recipe: Recipe) -> Any:
        """Freeze what the recipe does not train, and add its adapter if it has one."""
        for tower in towers_of(network):
            network.get_submodule(tower).requires_grad_(False)
        return lora.attach(network, recipe, self.peft_task, self.trained_head(network)) if recipe.lora_rank else None

    def empty_network(self, dtype: torch.dtype = torch.float32) -> Any:
        """A new network without weights, which is not quantised even if the files are."""
        with torch.device("meta"):
            return self._network(Loading(dtype, empty=True))[0]

    def stored_network(self, loading: Loading) -> tuple[Any, Any]:
        """The network as it was stored, and its adapter if it has one."""
        network, missing = self._network(loading)
        supplied = self.trained_head(network) if self.source.adapter else []
        self._require([name for name in missing if not is_within(name, supplied)])
        return network, lora.load(network, self.folder) if self.source.adapter else None

    def placed_network(self, strategy: Strategy) -> tuple[Any, Any]:
        """The same on the devices, ready to run."""
        if self.loaded:
            strategy.network = strategy.module = self.loaded[0]
            return self.loaded
        network, adapter = self.stored_network(strategy.loading(frozen=True, quantized=self.source.quantize != "none"))
        strategy.place(network)
        return network, adapter

    def save_beside_weights(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        for file in (file for pattern in self.own_files for file in self.folder.glob(pattern)):
            copy = folder / file.relative_to(self.folder)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(file.read_bytes())

    def base_dtype(self) -> torch.dtype:
        """The type in which an adapter's base is stored."""
        return AutoConfig.from_pretrained(self._weights, **self._trust).dtype or torch.float32

    def rebuilt(self, model: Objective[R], recipe: Recipe, weights: dict[str, torch.Tensor]) -> Objective[R]:
        """A plain copy of a sharded model, good only for export: it may have the trained weights alone."""
        # The towers are stored too, and only the files have their weights.
        network, _ = self._network(Loading(empty=bool(recipe.lora_rank) or not towers_of(self.skeleton)))
        untie(network, weight_names(model.network))
        adapter = self._new_adapter(network, recipe)
        for name, tensor in (*network.named_parameters(), *network.named_buffers()):
            tensor.data = weights.get(name, tensor.data)
        return replace(model, network=network, adapter=adapter)


ObjectiveT = TypeVar("ObjectiveT", bound=Objective[Any])


class WholeFiles(ModelFiles[R], Generic[R, ObjectiveT]):
    """Of a network that needs no new head, and so is trained just as it is run."""

    @abstractmethod
    def _objective(self, **shared: Any) -> ObjectiveT:
        """`shared` are the fields that every objective has."""

    def for_running(self, job: DataJob, max_length: int, strategy: Strategy) -> ObjectiveT:
        network, adapter = self.placed_network(strategy)
        return self._objective(network=network, adapter=adapter, tokenizer=self.tokenizer, max_length=max_length)

    def for_training(
        self, info: DatasetInfo, recipe: Recipe, rows: R, loading: Loading, session: Session
    ) -> ObjectiveT:
        self.set_dropout(recipe.dropout)
        network, _ = self.stored_network(loading)
        adapter = self._new_adapter(network, recipe)
        max_length = self.length(recipe.max_length, info)
        return self._objective(network=network, adapter=adapter, tokenizer=self.tokenizer, max_length=max_length)
