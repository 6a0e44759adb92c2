"""Sources, and the targets that an encoder-decoder model learns to write for them."""

from pydantic import Field

from prefect_finetune.kinds.parts import Engine, KindClass, Parts
from prefect_finetune.spec.fields import Group, Text


class Prefixing(Group):
    prefix: Text | None = Field(
        None,
        description='Put this text before every source of a sequence-to-sequence model, such as "summarize: " for '
        "T5. A trained model keeps it.",
    )
    source_lang: Text | None = Field(
        None, description="Give a multilingual model's code for the source language, such as eng_Latn or en_XX."
    )
    target_lang: Text | None = Field(
        None, description="Give its code for the target language. A trained model keeps both codes."
    )


def _kind() -> KindClass:
    from prefect_finetune.kinds.seq2seq.kind import Seq2SeqKind

    return Seq2SeqKind


def _engine() -> Engine:
    from prefect_finetune.kinds.seq2seq.engine.running import ENGINE

    return ENGINE


PARTS = Parts(task="seq2seq", scored_beside_base=True, prompting=Prefixing, load_kind=_kind, load_engine=_engine)
