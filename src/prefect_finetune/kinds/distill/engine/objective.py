"""The reverse KL from the student to its teacher, over the whole vocabulary, at each token of the student's samples."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from prefect_finetune.engine.batches import Indices, Schedule
from prefect_finetune.engine.fast.attention import PACKED
from prefect_finetune.engine.fast.loss import token_divergences
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.networks import Loading
from prefect_finetune.engine.objective import Step, Term, speed_up_on_cpu
from prefect_finetune.engine.session import Advance, uncounted
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.kinds.chat.engine import packing
from prefect_finetune.kinds.chat.engine.files import ChatFiles
from prefect_finetune.kinds.chat.engine.rows import Conversations
from prefect_finetune.kinds.chat.engine.sampled import Prompts, SampledObjective, Samples, mean_length, written_tokens
from prefect_finetune.scores.outcomes import Array
from prefect_finetune.spec.references import Figures

_WINDOW_ROWS = 1024


def figures_of(columns: dict[str, Array]) -> Figures:
    return {"rows": len(columns["kl"])} | {name: float(values.mean()) for name, values in columns.items()}


@dataclass(kw_only=True)
class DistillObjective(SampledObjective):
    teacher: Any = None
    """A frozen network, which every rank holds whole."""

    def load_teacher(self, files: ChatFiles, strategy: Strategy) -> None:
        assert files.teacher
        loading = Loading(strategy.dtype, strategy.device, quantized=files.teacher.source.quantize != "none")
        self.teacher = files.teacher.stored_network(loading)[0].eval().requires_grad_(False)

    def before_training(self, inputs: Inputs, strategy: Strategy, train: Conversations, learned: Indices) -> None:
        super().before_training(inputs, strategy, train, learned)
        assert isinstance(inputs.files, ChatFiles)
        self.load_teacher(inputs.files, strategy)

    def _start_packing(self, strategy: Strategy, longest: int) -> str | None:
        if self.teacher and not self._teacher_is_packed:  # a trace has none
            packing.start_packing(self.teacher, strategy, min(self.limit, longest + self.sampling.max_new_tokens))
            speed_up_on_cpu(self.teacher, strategy)
        return super()._start_packing(strategy, longest)

    @property
    def _teacher_is_packed(self) -> bool:
        return bool(self.teacher.config._attn_implementation == PACKED)

    def _task_step(self, strategy: Strategy, rows: Conversations, schedule: Schedule, number: int) -> Step:
        assert isinstance(rows, Prompts)
        batch = schedule.batch(number)
        options = self.sampling.model_copy(update={"seed": schedule.sampling_seed(number)})
        groups = self.write(strategy, rows, batch, options)
        samples = Samples.of(rows, batch, groups, np.ones((len(batch), options.samples)))
        term = Term(samples, np.arange(len(samples)), 1 / written_tokens(groups))
        return Step([term], {"answer_tokens": mean_length(groups)})

    def sample_losses(self, module: Any, samples: Samples, batch: Indices, device: torch.device) -> torch.Tensor:
        # One family pads its vocabulary differently from size to size. The padding stands for no token.
        width = min(each.config.get_text_config().vocab_size for each in (self.network, self.teacher))
        ids, _, wanted = samples.marked(batch, device)
        with torch.no_grad():
            known = [each.clip(max=width - 1) for each in ids]
            taught = packing.logits_for(self.teacher, known, wanted, not self._teacher_is_packed)
        logits = packing.logits_for(module, ids, wanted, self.padded)
        return token_divergences(logits[:, :width] if logits.shape[1] > width else logits, taught[:, :width])

    def _mean_divergences(self, samples: Samples, device: torch.device, batch: Indices) -> torch.Tensor:
        losses = self.sample_losses(self.network, samples, batch, device)
        counts = [samples.answer_tokens(each) for each in batch[:, None]]
        return torch.stack([each.mean() for each in losses.split(counts)])[:, None]

    def divergences(
        self, strategy: Strategy, rows: Prompts, some: Indices, advance: Advance = uncounted
    ) -> dict[str, Array]:
        """Return the mean KL and the length of one sample for each prompt. Every rank must call this."""
        options = self.sampling.model_copy(update={"samples": 1})
        means = []
        lengths = []
        for window in np.split(some, range(_WINDOW_ROWS, len(some), _WINDOW_ROWS)):
            groups = self.write(strategy, rows, window, options)
            samples = Samples.of(rows, window, groups, np.ones((len(window), 1)))
            work = partial(self._mean_divergences, samples, strategy.device)
            is_padded = self.padded or not self._teacher_is_packed
            means += strategy.tabulate(work, 1, np.arange(len(window)), samples.lengths, is_padded, advance).tolist()
            lengths += [len(each.tokens) for (each,) in groups]
        return {"kl": np.ravel(means), "answer_tokens": np.array(lengths, dtype=float)}

    def score(self, strategy: Strategy, rows: Conversations, some: Indices) -> Figures | None:
        assert isinstance(rows, Prompts)
        columns = self.divergences(strategy, rows, some)
        return figures_of(columns) if np.isfinite(columns["kl"]).all() else None
