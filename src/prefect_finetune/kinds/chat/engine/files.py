"""Loading a causal language model, with a chat template and an end to its answers."""

from pathlib import Path
from typing import Any, Self

from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM

from prefect_finetune.engine.files import WholeFiles
from prefect_finetune.engine.networks import Loading
from prefect_finetune.engine.session import Session
from prefect_finetune.errors import InputError
from prefect_finetune.keys import digest
from prefect_finetune.kinds.chat import Thinking
from prefect_finetune.kinds.chat.calls import Message, conversation
from prefect_finetune.kinds.chat.engine.chat import Chat
from prefect_finetune.kinds.chat.engine.objective import ChatObjective
from prefect_finetune.kinds.chat.engine.rows import Conversations, TrainingRows, tokenise_answers, tokenise_prompts
from prefect_finetune.kinds.chat.engine.template import plain_template, set_thinking
from prefect_finetune.spec.parameters import Prompting, Recipe
from prefect_finetune.spec.references import DatasetInfo, ModelSource

_DEFAULT_LENGTH = 2048
_RENDERING = 3
"""Raise it when the same conversation and template come to give other tokens."""


class ChatFiles(WholeFiles[Conversations, ChatObjective]):
    auto_class = AutoModelForCausalLM
    peft_task = "CAUSAL_LM"
    purpose = "a causal language model"
    has_language_head = True
    teacher: "ChatFiles | None" = None

    def __init__(self, source: ModelSource, folder: Path, base: Path | None = None) -> None:
        super().__init__(source, folder, base)
        config = self.config
        tokenizer = self.tokenizer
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

    def take_teacher(self, teacher: Self) -> None:
        """A model without a chat template takes its teacher's, so that the teacher is asked as it was taught."""
        if self.tokenizer.get_vocab() != teacher.tokenizer.get_vocab():
            raise InputError(
                f'"{teacher.source.name}" and "{self.source.name}" have different tokenizers, so their distributions '
                "cannot be compared. Choose two models of one family."
            )
        self.teacher = teacher
        if teacher.has_own_template and not self.has_own_template:
            self.tokenizer.chat_template = teacher.tokenizer.chat_template
            self.chat = Chat(self.tokenizer, teacher.source.name)
            self.has_own_template = True

    def configure(self, options: Prompting) -> None:
        enabled = options.part(Thinking).enable_thinking
        if enabled is not None:
            set_thinking(self.tokenizer, enabled, self.source.name)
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
        return (TrainingRows if split == "train" else Conversations)(tokens, split)

    def conversation(self, prompt: str, label: Any) -> list[Message]:
        """Return a stored row's messages, with the answer that is wanted."""
        return conversation(prompt, label)

    def end_tokens(self) -> list[int]:
        own = self.generation_config().eos_token_id
        ends = [*self.chat.end_token_ids, self.tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
        return [number for number in dict.fromkeys(ends) if number is not None]

    def _objective(self, **shared: Any) -> ChatObjective:
        settings = self.generation_config()
        settings.eos_token_id = self.end_tokens()
        settings.pad_token_id = self.tokenizer.pad_token_id
        settings._from_model_config = False
        return ChatObjective(**shared, generation_config=settings, limit=self.limit, chat=self.chat)

    def for_training(
        self, info: DatasetInfo, recipe: Recipe, rows: Conversations, loading: Loading, session: Session
    ) -> ChatObjective:
        if not self.has_own_template:
            session.note("The model has no chat template, so it gets a plain one, which is saved with it.")
        return super().for_training(info, recipe, rows, loading, session)
