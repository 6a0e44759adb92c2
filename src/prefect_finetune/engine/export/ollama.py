"""A Modelfile. Ollama reads no Jinja, and would guess at the template, so one in Go's syntax is made by rendering."""

import json
import re
from typing import Any

from prefect_finetune.errors import InputError
from prefect_finetune.kinds.chat.engine.template import Template
from prefect_finetune.spec.exports import GGUF_FILE

_SLOT = "\ufdd1"
_TURNS = ("user", "assistant", "user")
_GO_TEMPLATE = (
    "{{ if .System }}%s{{ .System }}%s{{ else }}%s{{ end }}"
    "{{ range $i, $m := .Messages }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if eq (len (slice $.Messages $i)) 1 }}%s{{ else }}%s{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if gt (len (slice $.Messages $i)) 1 }}%s{{ end }}{{ end }}'
    "{{ end }}"
)


def _between(template: Template, tokenizer: Any, *roles: str) -> list[str]:
    """Return the text around the messages of a prompt, without a start token that Ollama adds itself."""
    messages = [{"role": role, "content": _SLOT} for role in roles]
    template.require_roles(messages)
    text = template.render(messages, prompt=True)
    adds_start = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    return text.removeprefix(tokenizer.bos_token if adds_start else "").split(_SLOT)


def modelfile(tokenizer: Any, name: str, ends: list[int], context: int) -> str:
    template = Template(tokenizer, name)
    start, after_user, after_answer, prompt = _between(template, tokenizer, *_TURNS)
    try:
        before_system, after_system, *_ = _between(template, tokenizer, "system", *_TURNS)
    except InputError:  # it has no such role, so a system prompt opens the first question
        before_system = start
        after_system = "\n\n"
    pieces = before_system, after_system, start, prompt, after_user, after_answer
    text = _GO_TEMPLATE % tuple(f"{{{{ {json.dumps(each, ensure_ascii=False)} }}}}" for each in pieces)
    stops = [each for each in tokenizer.convert_ids_to_tokens(ends) if not re.search(r'["\s]', each)]
    settings = [*(f'stop "{each}"' for each in stops), f"num_ctx {context}", "repeat_penalty 1"]
    return "\n".join([f"FROM ./{GGUF_FILE}", f'TEMPLATE """{text}"""', *(f"PARAMETER {each}" for each in settings), ""])
