"""Round schedules: how a training run divides its budget, and when it identifies its twin."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np

from ...components.fitting.identifier import MIN_TRANSITIONS
from ...components.learning.training import TrainingLoop
from .plan import TrainingPlan


@dataclass(frozen=True)
class Round:
    """One of `count` rounds, numbered from 1. `end` and `next_end` are in the unit of the budget."""

    number: int
    count: int
    end: int
    next_end: int

    @property
    def title(self) -> str:
        return f"Round {self.number} of {self.count}"


class RoundSchedule(Protocol):
    """Decides which stages of the pipeline run in each round."""

    def list_rounds(self) -> list[Round]:
        """Return all rounds, including finished ones. The offline data must already be loaded."""

    def is_pending(self, round_: Round) -> bool:
        """Return whether `round_` needs more episodes or, in an offline run, more training iterations."""

    def is_identification_due(self, round_: Round) -> bool:
        """Return whether system identification and simulation training follow `round_`."""

    def describe_stages(self) -> str:
        """Return the stages that the next round interleaves, for the name of its task."""


@dataclass(frozen=True)
class FixedSchedule:
    """Rounds that end at `evaluation.rounds_end_at` or divide the budget evenly, without system identification."""

    plan: TrainingPlan
    training: TrainingLoop

    def list_rounds(self) -> list[Round]:
        settings, size = self.plan.settings.evaluation, self.plan.budget.size
        even_ends = (math.ceil(size * number / settings.rounds) for number in range(1, settings.rounds))
        return _make_rounds(sorted({min(end, size) for end in (*(settings.rounds_end_at or even_ends), size)}))

    def is_pending(self, round_: Round) -> bool:
        return self.training.progress < round_.end

    def is_identification_due(self, round_: Round) -> bool:
        return False

    def describe_stages(self) -> str:
        return _describe_training_stages(self.plan)


@dataclass(frozen=True)
class TwinFirstSchedule:
    """Identification after the warm-up, and then at growing intervals, because the fit converges early."""

    plan: TrainingPlan
    training: TrainingLoop

    def list_rounds(self) -> list[Round]:
        settings, budget = self.plan.settings, self.plan.budget
        if budget.is_offline:
            return _make_rounds([budget.size])
        if budget.episodes:
            ends = np.linspace(budget.size, 0, settings.practice.rounds).round().astype(int).tolist()
            return _make_rounds(sorted(set(ends)))
        offline_steps = self.training.counters.offline_steps
        first_total = max(offline_steps, settings.exploration.warmup_steps)
        totals = np.geomspace(offline_steps + budget.size, first_total, settings.practice.rounds)
        return _make_rounds(sorted({round(total) - offline_steps for total in totals}))

    def is_pending(self, round_: Round) -> bool:
        # The first fit needs the whole warm-up, which a budget in episodes does not count.
        return self.training.progress < round_.end or self.training.is_warming_up

    def is_identification_due(self, round_: Round) -> bool:
        training = self.training
        assert training.simulation_trainer
        required_steps = max(int(training.simulation_trainer.identification_step_count) + 1, MIN_TRANSITIONS)
        return training.progress < round_.next_end and training.counters.real_steps >= required_steps

    def describe_stages(self) -> str:
        return "collect excitation data" if self.training.is_warming_up else _describe_training_stages(self.plan)


def _make_rounds(ends: Sequence[int]) -> list[Round]:
    return [
        Round(number, len(ends), end, next_end)
        for number, (end, next_end) in enumerate(pairwise([*ends, sys.maxsize]), start=1)
    ]


def _describe_training_stages(plan: TrainingPlan) -> str:
    settings = plan.settings
    stages = [] if plan.budget.is_offline else ["collect"]
    if settings.learner:
        return ", ".join([*stages, f"train {plan.method}"])
    if settings.model.updates_per_step and plan.stage != "train-policy":
        stages.append("train world model")
    if settings.imagination.share:
        stages.append("generate rollouts")
    return ", ".join([*stages, "train TD3"])
