"""Loading a causal language model, with a chat template and an end to its answers."""

from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM

from prefect_finetune.engine.files import ModelFiles
from prefect_finetune.engine.networks import Loading
from prefect_finetune.engine.objectives.chat.chat import Chat
from prefect_finetune.engine.objectives.chat.objective import ChatObjective
from prefect_finetune.engine.objectives.chat.rows import Conversations, tokenise_answers, tokenise_prompts
from prefect_finetune.engine.objectives.chat.template import plain_template, set_thinking
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.keys import digest
from prefect_finetune.spec.parameters import Prompting, Recipe, Thinking
from prefect_finetune.spec.references import DatasetInfo, ModelSource

_DEFAULT_LENGTH = 2048
_RENDERING = 3
"""Raise it when the same conversation and template come to give other tokens."""


class ChatFiles(ModelFiles[Conversations]):
    auto_class = AutoModelForCausalLM
    peft_task = "CAUSAL_LM"
    purpose = "a causal language model"
    has_language_head = scored_beside_base = True
    prompting = Thinking

    def __init__(self, source: ModelSource, folder: Path, base: Path | None = None) -> None:
        super().__init__(source, folder, base)
        config, tokenizer = self.config, self.tokenizer
        # transformers would build these with a language head, which then sees the tokens that it should predict.
        encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        if encoder or config.is_encoder_decoder:
            raise self._refusal(
                f"is a {config.model_type} model, not a causal language model. Choose one such as Llama."
            )
        if not tokenizer.is_fast or tokenizer.eos_token is None:
            raise self._refusal("needs a tokenizer.json with an end token. Save one beside it.")
        self.has_own_template = bool(tokenizer.chat_template)
        tokenizer.chat_template = tokenizer.chat_template or plain_template(tokenizer)
        tokenizer.split_special_tokens = False  # the template's own are meant, and `Chat` sees to the messages'
        self.chat = Chat(tokenizer, source.name)

    def configure(self, options: Prompting) -> None:
        super().configure(options)
        if options.enable_thinking is not None:
            set_thinking(self.tokenizer, options.enable_thinking, self.source.name)
            self.chat = Chat(self.tokenizer, self.source.name)

    @property
    def identity(self) -> str:
        return digest([super().identity, self.tokenizer.chat_template, self.tokenizer.special_tokens_map, _RENDERING])

    def length(self, asked: int | None, info: DatasetInfo) -> int:
        answered = any(split.labelled for split in info.splits.values())
        return super().length(asked or (min(self.limit, _DEFAULT_LENGTH) if answered else self.limit), info)

    def tokenise(self, file: Path, info: DatasetInfo, max_length: int, folder: Path) -> dict[str, int]:
        write = tokenise_answers if info.splits[file.stem].labelled else tokenise_prompts
        return write(file, self.chat, max_length, folder)

    def rows(self, dataset: Path, tokens: Path, split: str, info: DatasetInfo) -> Conversations:
        return Conversations(tokens, split)

    def end_tokens(self) -> list[int]:
        own = self.generation_config().eos_token_id
        ends = [*self.chat.end_token_ids, self.tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
        return [number for number in dict.fromkeys(ends) if number is not None]

    def _generation_config(self) -> Any:
        config = self.generation_config()
        config.eos_token_id = self.end_tokens()
        config.pad_token_id, config._from_model_config = self.tokenizer.pad_token_id, False
        return config

    def _model(self, network: Any, adapter: Any, max_length: int) -> ChatObjective:
        return ChatObjective(
            network=network,
            tokenizer=self.tokenizer,
            max_length=max_length,
            adapter=adapter,
            generation_config=self._generation_config(),
            limit=self.limit,
            chat=self.chat,
        )

    def for_running(self, max_length: int, strategy: Strategy) -> ChatObjective:
        return self._model(*self.placed_network(strategy), max_length)

    def for_training(
        self, info: DatasetInfo, recipe: Recipe, rows: Conversations, loading: Loading, session: Session
    ) -> ChatObjective:
        if not self.has_own_template:
            session.note("The model has no chat template, so it gets a plain one, which is saved with it.")
        self.set_dropout(recipe.dropout)
        network, _ = self.stored_network(loading)
        return self._model(network, self._new_adapter(network, recipe), self.length(recipe.max_length, info))


Files = ChatFiles
