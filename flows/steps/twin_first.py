"""The sim-to-real stages of a twin-first run: system identification, then training and evaluation in simulation."""

import logging
import shlex

from ...components.errors import RunStopped
from ...components.fitting.identifier import ParameterPosterior
from ...components.rig.model_spec import ModelRigSpec
from ...components.rig.spec import RigSpec
from ...components.rig.strength import list_stronger_variants
from ...components.store.episodes import concatenate_episodes
from ...components.tasks.compatibility import convert_snapshot
from ..engine.tasks import log_to_prefect
from .fits import FitSource, log_fitted_rig, save_fit
from .metrics import EXPECTED_SUCCESS_METRIC, MetricAverager
from .rigs import sum_robot_time_by_run_id
from .runner import TrainingRunner

TORQUE_ADVICE_THRESHOLD = 0.8
"""Below this expected success rate, higher torque limits are simulated."""
TORQUE_STOP_THRESHOLD = 0.5
"""Below this expected success rate, the run stops if a higher torque limit would help."""
MIN_SUCCESS_GAIN = 0.2
"""The increase in expected success rate from which a higher torque limit is recommended."""
STATIONARY_OBJECT_ADVICE = (
    "Check that it moves freely at this motion.torque_fraction, that the fingers reach it and that its pose is "
    "measured: a marker must be attached to it."
)

logger = logging.getLogger("griplab")


class PoorFitError(Exception):
    """No fit explains the rig, so settings that rely on simulation training would only slow the run down."""


class TwinStages:
    """One round of sim-to-real stages, on all real transitions that `runner` has so far. It does not use the rig."""

    def __init__(self, runner: TrainingRunner) -> None:
        assert runner.training.simulation_trainer
        self.trainer = runner.training.simulation_trainer
        self.rig = self.trainer.problem.rig
        self.round_number = int(self.trainer.round_count) + 1
        self._runner, self._run, self._counters = runner, runner.run, runner.counters
        self._datasets, real_episodes = list(runner.input_datasets), list(runner.real_offline_episodes)
        if collected_data := runner.collector.read_dataset():
            self._datasets.append(collected_data)
            real_episodes.append(convert_snapshot(collected_data, runner.problem).episodes)
        runner.show_status("identifying the twin")
        self._transitions = self.trainer.identifier.to_transitions(concatenate_episodes(real_episodes), self.rig)

    @property
    def is_fit_usable(self) -> bool:
        """Whether the latest fit is accurate enough for the learner to sample simulated transitions."""
        return bool(self.trainer.learner.simulated_fraction)

    def identify_twin(self) -> ParameterPosterior:
        """Fit the twin's parameters to all real transitions, log the fit, and store it if it is usable."""
        transitions = self._transitions
        posterior, accuracy = self.trainer.identify_twin(transitions)
        metrics = accuracy.to_metrics() | {"share": float(self.trainer.learner.simulated_fraction)}
        self._run.log_metrics(metrics, self._counters.real_steps, "twin/")
        log_fitted_rig(self._run, self.trainer.identifier.build_fitted_rig(self.rig, posterior.twin, transitions))
        self._run.set_tags({"fit_summary": accuracy.summary})
        summary = f"After {len(transitions)} real steps, {accuracy.summary}."
        if self.is_fit_usable:
            self._save_fit(posterior.twin)
            logger.info("%s", summary)
        elif not accuracy.object_moved:
            logger.warning("%s %s", summary, STATIONARY_OBJECT_ADVICE)
        else:
            logger.warning(
                "%s The fit is too poor for simulation training. Check that the rig file describes this object.",
                summary,
            )
        return posterior

    def train_in_simulation(self, posterior: ParameterPosterior) -> None:
        """Train the world model and TD3 on real transitions and on those of twins sampled from `posterior`."""
        averager, simulated_buffer = MetricAverager(), self.trainer.learner.simulated_buffer
        previous_step_count = simulated_buffer.added_count

        def finish_iteration(completed_count: int, metrics: dict[str, float]) -> None:
            averager.add(metrics)
            self._runner.show_status(f"training in simulation, {completed_count / self.trainer.settings.turns:.0%}")

        self.trainer.train(posterior, finish_iteration)
        step_count = simulated_buffer.added_count - previous_step_count
        self._counters.simulated_steps += step_count
        self._run.log_metrics(averager.pop_means(), self._counters.real_steps, "practice/")
        log_to_prefect(f"Trained on {step_count:,} simulated steps.")

    def evaluate_in_simulation(self, posterior: ParameterPosterior) -> None:
        """Log the policy's success rate in twins sampled from `posterior`."""
        self._runner.show_status("evaluating in simulation")
        success_rate = self.trainer.estimate_success_rate(posterior)
        robot_minutes = self._counters.total_robot_time_s / 60
        metrics = {EXPECTED_SUCCESS_METRIC: success_rate, "twin/after_robot_minutes": robot_minutes}
        self._run.log_metrics(metrics, self._counters.real_steps)
        logger.info("The success rate in the fitted twins is %.0f/100.", success_rate * 100)

    def check_stop_conditions(self, posterior: ParameterPosterior, is_last_round: bool) -> None:
        """Stop the run, or warn, if `posterior` shows that more robot time would be wasted.

        Raises:
            RunStopped: The object does not move, or the torque limit is too low for the task.
            PoorFitError: No fit has been usable.
        """
        is_first_round = self.round_number == 1
        # A gripper's first fit has too few steps to diagnose it. Later rounds never stop, so that a resume can proceed.
        diagnosis_round = 1 if isinstance(self.rig, ModelRigSpec) else 2
        is_stop_allowed = self.round_number == diagnosis_round and not is_last_round
        if is_stop_allowed and not self.trainer.identifier.has_object_moved(posterior.twin, self._transitions):
            raise RunStopped(
                f"The object did not move in {len(self._transitions)} steps, so the run stops to save robot time. "
                f"{STATIONARY_OBJECT_ADVICE}"
            )
        if not self.trainer.learner.simulated_buffer.added_count and (is_last_round or not is_first_round):
            logger.warning(
                "The run falls back to dyna, without a twin. That needs about five times as many real steps."
            )
            raise PoorFitError
        success_rate = None if self.round_number < diagnosis_round else self._runner.metrics.get_expected_success_rate()
        if success_rate is None or not (advice := self._find_torque_advice(posterior, success_rate)):
            return
        if is_stop_allowed and success_rate < TORQUE_STOP_THRESHOLD:
            raise RunStopped(
                f"The torque limit is too low for this task, so the run stops to save robot time. {advice} "
                f"With the edited rig file as RIG.yaml: {self._format_next_command(is_stopping=True)}"
            )
        logger.warning(
            "The torque limit is low for this task. %s After this run, with the edited rig file as RIG.yaml: %s",
            advice,
            self._format_next_command(is_stopping=False),
        )

    def _save_fit(self, twin: RigSpec) -> None:
        robot_time_s = sum_robot_time_by_run_id(self._datasets)
        if initial_fit := self._runner.plan.initial_fit:
            for run_id, seconds in initial_fit.robot_time_s_by_run_id.items():
                robot_time_s[run_id] = max(seconds, robot_time_s.get(run_id, 0))
        source = FitSource(run=self._run.name, robot_time_s_by_run_id=robot_time_s)
        save_fit(self._runner.workspace, self.rig, twin, source)

    def _find_torque_advice(self, posterior: ParameterPosterior, success_rate: float) -> str | None:
        """Return a recommendation if `success_rate` is low and a higher torque limit raises it in simulation."""
        if success_rate >= TORQUE_ADVICE_THRESHOLD:
            return None
        for variant in list_stronger_variants(self.rig):
            improved_rate = self.trainer.estimate_success_rate(posterior, variant.apply)
            if improved_rate >= success_rate + MIN_SUCCESS_GAIN:
                return (
                    f"With {variant.description}, the fitted twins score {improved_rate * 100:.0f} instead of "
                    f"{success_rate * 100:.0f}. Raise {variant.remedy} if the rig withstands that torque, or make the "
                    "object easier to move."
                )
        return None

    def _format_next_command(self, is_stopping: bool) -> str:
        """Return the command that continues with an edited rig file. `resume` accepts none for a twin."""
        if self.rig.is_twin:
            arguments = ["train", self.trainer.problem.layout.task, "--init", self._run.name]
        else:
            arguments = ["resume", self._run.name]
            if not is_stopping:
                arguments += ["--steps", str(self._counters.real_steps)]
        return shlex.join(["griplab", *arguments, "--rig", "RIG.yaml", "--workspace", str(self._runner.workspace.root)])
