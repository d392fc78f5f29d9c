"""The metrics, weights and figures that a training run logs."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from statistics import fmean

from ...components.durations import format_duration
from ...components.evaluation.episodes import (
    EvaluationScore,
    is_batchable,
    run_batched_episodes,
    run_evaluation_episodes,
    score_episodes,
)
from ...components.evaluation.media import CurvePoint, plot_learning_curve
from ...components.learning.training import TrainingLoop
from ...components.seeds import RandomStream, make_torch_rng
from ...components.store.episodes import Episodes, concatenate_episodes
from ...components.tasks.catalog import get_backend, is_simulated, open_environment
from ..tracking.artifacts import log_policy, log_world_model
from ..tracking.run import TrackedRun
from .plan import TrainingPlan
from .progress import format_progress
from .run_context import log_model_accuracy, log_rollout_sample

EXPECTED_SUCCESS_METRIC = "twin/expected_success"
ITERATIONS_PER_POINT = 25
"""Training metrics are noisy and numerous, so each logged point is the mean of this many iterations."""
SAMPLE_ROLLOUT_COUNT = 10
ITERATION_PHASES = {
    "model": ("world model training", "loss", "model/loss"),
    "imagining": ("rollouts", "mean reward", "imagination/reward"),
    "td3": ("TD3", "critic loss", "td3/critic_loss"),
    "learner": ("training", "loss", "learner/loss"),
}
"""For each key of `Learner.elapsed_s`: the phase's label, and the label and name of its main metric."""


class MetricAverager:
    """Accumulates metric values by name."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)

    def add(self, metrics: Mapping[str, float]) -> None:
        """Add one value for each name in `metrics`."""
        for name, value in metrics.items():
            self._values[name].append(value)

    def pop_means(self) -> dict[str, float]:
        """Return the mean of each metric, and discard the values."""
        means = {name: fmean(values) for name, values in self._values.items()}
        self._values.clear()
        return means


class MetricsLogger:
    """Logs the progress of `training` to the MLflow `run`, against the number of real steps."""

    def __init__(self, run: TrackedRun, plan: TrainingPlan, training: TrainingLoop) -> None:
        self._run, self._plan, self._training = run, plan, training
        self._learner, self._counters = training.learner, training.counters
        self._point_averager = MetricAverager()
        self.start_round()

    def log_totals(self) -> None:
        """Log the cumulative steps and robot time."""
        self._run.log_metrics(self._counters.get_total_metrics(), self._counters.real_steps)

    def log_episode(self, episode: Episodes) -> None:
        """Log the metrics of `episode`, the latest one that was counted."""
        metrics = self._counters.get_episode_metrics(episode, self._plan.problem.layout.has_success)
        self._run.log_metrics(metrics, self._counters.real_steps)

    def add_iteration_metrics(self, metrics: Mapping[str, float]) -> None:
        """Accumulate the `metrics` of one training iteration, and log a point every `ITERATIONS_PER_POINT`."""
        self._point_averager.add(metrics)
        self._round_averager.add(metrics)
        if self._counters.iterations % ITERATIONS_PER_POINT == 0:
            self.flush_iteration_metrics()

    def flush_iteration_metrics(self) -> None:
        """Log the means of the iteration metrics since the last point."""
        self._run.log_metrics(self._point_averager.pop_means(), self._iteration_metric_step)

    def start_round(self) -> None:
        """Reset the timers and means that `format_round_summary` reports."""
        self._round_start_time = time.monotonic()
        self._round_start_progress = self._training.progress
        self._round_start_elapsed_s = dict(self._learner.elapsed_s)
        self._round_averager = MetricAverager()

    def format_round_summary(self, title: str) -> str:
        """Return the duration and main metric of each phase of the round `title`, and the run's progress."""
        budget, progress, means = self._plan.budget, self._training.progress, self._round_averager.pop_means()
        duration_s = time.monotonic() - self._round_start_time
        phase_durations_s = {
            phase: total_s - self._round_start_elapsed_s.get(phase, 0)
            for phase, total_s in self._learner.elapsed_s.items()
        }
        collection_s = duration_s - sum(phase_durations_s.values())
        phase_summaries = [] if budget.is_offline else [f"collection {format_duration(collection_s)}"]
        for phase, (phase_label, metric_label, metric) in ITERATION_PHASES.items():
            if phase_durations_s.get(phase):
                metric_text = f" ({metric_label} {means[metric]:.3g})" if metric in means else ""
                phase_summaries.append(f"{phase_label} {format_duration(phase_durations_s[phase])}{metric_text}")
        remaining_s = duration_s * (budget.size - progress) / max(progress - self._round_start_progress, 1)
        progress_text = format_progress(progress, budget.size, budget.unit, remaining_s)
        return f"{title} took {format_duration(duration_s)}: {', '.join(phase_summaries)}. Done: {progress_text}."

    def run_periodic_evaluation(self) -> None:
        """Evaluate the world model and, except on hardware, the policy, in a separate simulated environment."""
        self._log_model_accuracy(with_figure=False)
        problem, episode_count = self._learner.problem, self._plan.settings.evaluation.progress_episodes
        if episode_count and get_backend(problem.spec) != "hardware":
            metrics = score_episodes(self._run_episodes(episode_count), problem.layout.has_success).to_metrics()
            metrics["after_robot_minutes"] = self._counters.total_robot_time_s / 60
            self._run.log_metrics(metrics, self._counters.real_steps, "check/")

    def get_expected_success_rate(self) -> float | None:
        """Return the success rate in the fitted twins, if it was logged at the current step."""
        return dict(self._run.get_metric_history(EXPECTED_SUCCESS_METRIC)).get(self._counters.real_steps)

    def log_weights(self) -> str:
        """Log the policy, and the world model with its accuracy and sample rollouts. Return the policy's model URI."""
        learner = self._learner
        self.log_totals()
        model_uri = log_policy(self._run, learner.policy)
        if learner.policy.model:
            log_world_model(self._run, learner.policy.model)
            rng = make_torch_rng(self._plan.seed, RandomStream.REPORTS)
            log_rollout_sample(self._run, learner.problem, learner.sample_rollouts(SAMPLE_ROLLOUT_COUNT, rng))
            self._log_model_accuracy(with_figure=True)
        return model_uri

    def log_learning_curve(self, real_episodes: Sequence[Episodes], final_score: EvaluationScore | None) -> None:
        """Plot the scores of `real_episodes`, the periodic evaluations and `final_score` against robot time."""
        plan, layout = self._plan, self._learner.problem.layout
        if layout.has_success:
            names = ("success_rate", "success_low", "success_high")
        else:
            names = ("mean_return", "return_low", "return_high")
        columns = [
            [value for _, value in self._run.get_metric_history(f"check/{name}")]
            for name in ("after_robot_minutes", *names)
        ]
        periodic_points: list[CurvePoint] = list(zip(*columns, strict=False))
        metrics = final_score.to_metrics() if final_score else {}
        robot_minutes = self._counters.total_robot_time_s / 60
        final_point = (robot_minutes, *(metrics[name] for name in names)) if names[1] in metrics else None
        title = f"{layout.task}, {plan.method}, seed {plan.seed}"
        if is_simulated(plan.problem):
            title += " (simulated)"
        episodes = concatenate_episodes(real_episodes)
        with self._run.write_artifact("learning_curve.png") as path:
            plot_learning_curve(title, episodes, layout.has_success, periodic_points, final_point).savefig(path)

    @property
    def _iteration_metric_step(self) -> int:
        """Real steps, or iterations in an offline run. The initial iterations are spread over the offline steps."""
        counters, budget = self._counters, self._plan.budget
        if budget.is_offline:
            return counters.iterations
        if not counters.steps:
            return counters.offline_real_steps * counters.iterations // budget.first_turns
        return counters.offline_real_steps + counters.steps

    def _run_episodes(self, count: int) -> Episodes:
        problem, policy = self._learner.problem, self._learner.policy
        seed, stream = self._plan.seed, RandomStream.PERIODIC_EVALUATION_GOALS
        if is_batchable(problem, policy):
            return concatenate_episodes(list(run_batched_episodes(problem, policy, range(count), seed, stream)))
        with closing(open_environment(problem)) as environment:
            return run_evaluation_episodes(environment, policy, count, seed, stream)

    def _log_model_accuracy(self, with_figure: bool) -> None:
        model = self._learner.policy.model
        if model and len(held_out_buffer := self._learner.held_out_buffer):
            log_model_accuracy(self._run, model, held_out_buffer.get_all(), self._counters.real_steps, with_figure)
