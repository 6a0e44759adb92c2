"""A policy gradient whose baseline is the mean reward of a prompt's answers.

Each batch of samples serves one update, so there is no older policy to clip against.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object

from prefect_finetune.engine.batches import Indices, Schedule
from prefect_finetune.engine.fast.loss import token_losses
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.objective import Step, Term
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.errors import NoGradient
from prefect_finetune.formatting import counted
from prefect_finetune.kinds.chat.engine.generation import Answer
from prefect_finetune.kinds.chat.engine.packing import logits_for
from prefect_finetune.kinds.chat.engine.rows import Conversations
from prefect_finetune.kinds.chat.engine.sampled import Prompts, SampledObjective, Samples, mean_length, written_tokens
from prefect_finetune.scores.outcomes import Array
from prefect_finetune.scores.rewards import Reply, Rewarder, Task, total
from prefect_finetune.spec.parameters import Generation
from prefect_finetune.spec.records import StepRecord
from prefect_finetune.spec.references import Figures

PATIENCE = 20
"""The steps in a row without a gradient after which training ends."""
Parts = dict[str, Array]


def rewarder_of(inputs: Inputs) -> Rewarder:
    assert inputs.job.extras.rewards
    return Rewarder.load(inputs.job.extras.rewards, inputs.scripts)


def rewards_of(
    rewarder: Rewarder, strategy: Strategy, tasks: Sequence[Task], groups: Sequence[Sequence[Answer]]
) -> list[Parts]:
    """Every rank must call this. A function gets one group at a time, however many ranks there are."""
    accelerator = strategy.accelerator
    own = [
        (place, rewarder.parts(tasks[place], [Reply(each.text, each.reply or "") for each in groups[place]]))
        for place in range(accelerator.process_index, len(groups), accelerator.num_processes)
    ]
    return [parts for _, parts in sorted(gather_object(own), key=lambda each: each[0])]


def mean_of(rewards: Array) -> float | None:
    given = rewards[~np.isnan(rewards)]
    return float(given.mean()) if len(given) else None


def advantages_of(rewards: Array) -> Array:
    """[prompts, answers]. An answer without a reward is neither better nor worse than the others."""
    given = np.ma.masked_invalid(rewards)
    differ = given.max(axis=1, keepdims=True) > given.min(axis=1, keepdims=True)  # a mean of equals may be rounded
    return np.asarray(((given - given.mean(axis=1, keepdims=True)) * differ).filled(0))


@dataclass(kw_only=True)
class GrpoObjective(SampledObjective):
    loss_shows_progress = False

    rewarder: Rewarder | None = None

    def before_training(self, inputs: Inputs, strategy: Strategy, train: Conversations, learned: Indices) -> None:
        super().before_training(inputs, strategy, train, learned)
        self.rewarder = rewarder_of(inputs)

    def _rewarded(
        self, strategy: Strategy, rows: Prompts, batch: Indices, options: Generation
    ) -> tuple[list[list[Answer]], Array]:
        assert self.rewarder
        groups = self.write(strategy, rows, batch, options)
        parts = rewards_of(self.rewarder, strategy, rows.tasks(batch), groups)
        return groups, np.array([total(each, options.samples) for each in parts])

    def _task_step(self, strategy: Strategy, rows: Conversations, schedule: Schedule, number: int) -> Step:
        assert isinstance(rows, Prompts)
        batch = schedule.batch(number)
        options = self.sampling.model_copy(update={"seed": schedule.sampling_seed(number)})
        groups, rewards = self._rewarded(strategy, rows, batch, options)
        advantages = advantages_of(rewards)
        samples = Samples.of(rows, batch, groups, advantages)
        # Those without an advantage need no pass, though every step must have one.
        useful = np.flatnonzero(samples.weights) if samples.weights.any() else np.arange(1)
        figures = {
            "reward": mean_of(rewards),
            "equal_groups": float(1 - advantages.any(axis=1).mean()),
            "answer_tokens": mean_length(groups),
        }
        return Step([Term(samples, useful, 1 / written_tokens(groups))], dict(figures))

    def sample_losses(self, module: Any, samples: Samples, batch: Indices, device: torch.device) -> torch.Tensor:
        """Less the ratio of a token's probability to what it was when it was sampled: -1, but with a gradient."""
        temperature = self.sampling.temperature
        if temperature == 1:
            losses = self._token_losses(module, samples, batch, device)
        else:
            ids, truth, wanted = samples.marked(batch, device)
            losses = token_losses(logits_for(module, ids, wanted, self.padded).float() / temperature, truth)
        return -(losses.detach() - losses).exp()

    def reason_to_stop(self, steps: list[StepRecord], planned: int) -> str | None:
        recent = steps[-PATIENCE:]
        if len(recent) < min(PATIENCE, planned) or any(each.figures["equal_groups"] != 1 for each in recent):
            return None
        if len(steps) > len(recent):
            return f"all answers to a prompt had got the same reward for {PATIENCE} steps, which gives no gradient"
        raise NoGradient(self._explain_equal_rewards(steps))

    def _explain_equal_rewards(self, steps: list[StepRecord]) -> str:
        reward = mean_of(np.array([each.figures["reward"] for each in steps], dtype=float))
        length = np.mean(np.array([each.figures["answer_tokens"] for each in steps], dtype=float))
        found = "none" if reward is None else f"{reward:.3g} on average"
        remedy = (
            "If it never earns the reward, give one for partly right answers, or start from a finetune/instruct run "
            "with model=@TAG. If its answers are all alike, raise temperature."
        )
        if length > 0.9 * self.sampling.max_new_tokens:
            remedy = f"Nearly all were cut at max_new_tokens={self.sampling.max_new_tokens}, so raise that. {remedy}"
        return (
            f"In {counted(len(steps), 'step')}, all of the model's answers to a prompt got the same reward ({found}). "
            f"That gives no gradient, so no model was stored. {remedy}"
        )

    def score(self, strategy: Strategy, rows: Conversations, some: Indices) -> Figures:
        assert isinstance(rows, Prompts)
        greedy = Generation(max_new_tokens=self.sampling.max_new_tokens)
        groups, rewards = self._rewarded(strategy, rows, some, greedy)
        return {"rows": len(some), "reward": mean_of(rewards), "answer_tokens": mean_length(groups)}
