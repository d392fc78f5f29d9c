"""The state and stages of a training run. `flows.train.run_pipeline` calls the stages in order."""

import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from ...components.config import to_yaml
from ...components.evaluation.episodes import EvaluationScore
from ...components.hints import hint_on_failure
from ...components.learning.learner import make_learner
from ...components.learning.sim_training import SimulationTrainer
from ...components.learning.training import TrainingLoop
from ...components.nn.compute import configure_torch
from ...components.policy.policy import make_policy
from ...components.rig.protocol import RigFault
from ...components.store.dataset import Snapshot
from ...components.store.episodes import Episodes
from ...components.tasks.catalog import TWIN, describe_backend, get_backend, make_problem
from ...components.tasks.compatibility import convert_snapshot
from ...components.tasks.problem import Problem
from ...components.tasks.task_environment import TaskEnvironment
from ..engine.tasks import as_task, log_to_prefect
from ..live.server import open_monitored_environment
from ..tracking.client import TrackingClient
from ..tracking.run import TrackedRun
from ..workspace import Workspace
from .checkpoints import CheckpointStore
from .evaluation import DEFAULT_EVALUATION_EPISODES, EvaluationTarget, PolicyEvaluator, select_target
from .fits import FitSource
from .metrics import MetricsLogger
from .plan import PLAN_FILE, TrainingPlan
from .progress import ProgressCallback, console, show_progress_bar
from .recording import EpisodeRecorder
from .results import PolicyResult
from .rigs import get_simulated_mask, has_rig_episodes, sum_robot_time_by_run_id
from .run_context import get_result_fields


class EpisodeCollector:
    """Owns the environment and the dataset of a training run. An offline run has no dataset."""

    def __init__(
        self,
        workspace: Workspace,
        run: TrackedRun,
        training: TrainingLoop,
        metrics: MetricsLogger,
        checkpoints: CheckpointStore,
    ) -> None:
        self._workspace, self._run, self._training = workspace, run, training
        self._metrics, self._checkpoints = metrics, checkpoints
        self._problem = training.learner.problem
        self._recorder = (
            None if training.budget.is_offline else EpisodeRecorder(workspace, run.dataset_name, self._problem, run)
        )
        self._environment: TaskEnvironment | None = None
        self.open_environments = ExitStack()

    @property
    def environment(self) -> TaskEnvironment:
        """The training environment. It opens on first use, so that the servos are not under torque while idle."""
        if self._environment is None:
            self._environment = self.open_environment(self._problem)
        return self._environment

    def open_environment(self, problem: Problem) -> TaskEnvironment:
        """Open an environment for `problem`, which `open_environments` closes."""
        return self.open_environments.enter_context(open_monitored_environment(problem, self._run.name))

    def release_hardware(self) -> None:
        """Disable torque and unlock the rig for other runs. A simulation stays open, since it has state."""
        if get_backend(self._problem.spec) == "hardware":
            self.open_environments.close()
            self._environment = None

    def collect_episode(self) -> None:
        """Collect, store and log one episode, with a training iteration during each step after the warm-up."""
        recorder, environment, counters = self._recorder, self.environment, self._training.counters
        assert recorder

        def store_episode(episode: Episodes) -> None:
            recorder.add_episode(episode, self._run.dataset_name)
            self._metrics.log_episode(episode)
            self._run.log_metrics(environment.get_health(), counters.real_steps, "rig/")

        try:
            self._training.run_episode(environment, store_episode)
        except RigFault as fault:
            counters.add_unstored_time(fault.duration_s)
            self._metrics.log_totals()
            raise
        finally:
            if not environment.is_simulation:
                self._checkpoints.save_counters(counters)

    def read_dataset(self) -> Snapshot | None:
        """Return the collected episodes, or None. Excluded ones are included, since the run has trained on them."""
        return self._recorder.dataset.read_all() if self._recorder else None

    def get_lost_episodes(self) -> Collection[int]:
        """Return the indices of the collected episodes that were lost to corruption."""
        return self._recorder.dataset.get_lost_episodes() if self._recorder else ()

    def merge_dataset(self) -> None:
        """Merge the dataset's per-episode files."""
        assert self._recorder
        self._recorder.dataset.merge()

    def log_dataset(self) -> Snapshot | None:
        """Log the collected episodes as the run's training dataset, and return them."""
        if snapshot := self.read_dataset():
            self._run.log_dataset(snapshot, "training")
        return snapshot


@dataclass(frozen=True)
class FinalEvaluation:
    """Where the final policy was evaluated, and its score. `score` is None if no episode was run."""

    target: EvaluationTarget
    evaluator: PolicyEvaluator
    score: EvaluationScore | None


class TrainingRunner:
    """Builds the learner, collector, checkpoint store and metrics logger for `plan`, and saves the plan."""

    def __init__(
        self, tracker: TrackingClient, run: TrackedRun, plan: TrainingPlan, input_datasets: Sequence[Snapshot]
    ) -> None:
        self.tracker, self.run, self.plan, self.input_datasets = tracker, run, plan, input_datasets
        self.workspace = tracker.workspace
        self.checkpoints = CheckpointStore(self.workspace, run.id)
        configure_torch(plan.settings.compute)
        self.problem = make_problem(plan.problem)
        self.policy = make_policy(self.problem, plan.settings, plan.seed)
        self.checkpoints.load_initial_weights(self.policy)
        learner = make_learner(self.policy, frozen_model=plan.stage == "train-policy")
        self.training = TrainingLoop(
            learner,
            plan.budget,
            plan.seed,
            on_iteration=self._finish_iteration,
            on_first_iteration=self._announce_compilation,
            simulation_trainer=SimulationTrainer(learner, plan.twin, plan.seed) if plan.twin else None,
        )
        self.counters = self.training.counters
        self.metrics = MetricsLogger(run, plan, self.training)
        self.collector = EpisodeCollector(self.workspace, run, self.training, self.metrics, self.checkpoints)
        # Saved after the dataset is created, so that a plan without a dataset implies that the dataset was deleted.
        plan.save(self.workspace.get_run_directory(run.id) / PLAN_FILE)
        self.real_offline_episodes: list[Episodes] = []
        self._update_progress: ProgressCallback = lambda completed, status: None

    @property
    def is_periodic_evaluation_due(self) -> bool:
        """True after a round of an online run, except during the warm-up and right before the final evaluation."""
        budget = self.plan.budget
        return not budget.is_offline and self.counters.iterations > 0 and self.training.progress < budget.size

    @contextmanager
    def manage_resources(self) -> Iterator[None]:
        """Announce the run, close its environments on exit, and add the resume command to any exception."""
        backend = describe_backend(self.plan.problem)
        console.print(f"Run {self.run.name}: {self.plan.method} on {self.problem.layout.task} ({backend})")
        hint = f"Progress is saved. Continue with: griplab resume {shlex.quote(self.run.name)}"
        with hint_on_failure(hint), self.collector.open_environments:
            yield

    def load_data(self) -> None:
        """Add the input datasets to the replay buffer, and restore the state at which the run stopped, if it did."""
        plan = self.plan
        if self._is_hardware_run:
            self.run.set_tags({"real_steps_on": "hardware"})
        for snapshot in self.input_datasets:
            self._add_input_dataset(snapshot)
        if plan.initial_fit:
            self._count_initial_fit(plan.initial_fit)
        collected_data, lost_episodes = self.collector.read_dataset(), self.collector.get_lost_episodes()
        simulation = self.collector.environment if collected_data and get_backend(plan.problem) != "hardware" else None
        title, total = ("Restoring", plan.budget.size) if collected_data else ("Pretraining", plan.budget.first_turns)
        with show_progress_bar(title, total) as self._update_progress:
            episodes = convert_snapshot(collected_data, self.problem).episodes if collected_data else None
            self.checkpoints.restore(self.training, episodes, simulation, self.metrics.log_episode, lost_episodes)
        if collected_data:
            self.metrics.log_totals()
        self.run.mark_restored()
        if plan.twin:
            self.counters.simulated_steps += self.training.learner.simulated_buffer.added_count

    @contextmanager
    def show_training_progress(self) -> Iterator[None]:
        """Show the progress bar that `show_status` updates."""
        with show_progress_bar("Training", self.plan.budget.size, self.plan.budget.unit) as self._update_progress:
            yield

    def show_status(self, status: str | None = None) -> None:
        """Update the progress bar with `status`, or by default with the recent score."""
        if status is None:
            has_success = self.problem.layout.has_success
            status = "warming up" if self.training.is_warming_up else self.counters.format_status(has_success)
        self._update_progress(self.training.progress, status)

    def save_checkpoint(self, only_if_due: bool = False) -> None:
        """Save a checkpoint; with `only_if_due`, at most one per `CHECKPOINT_INTERVAL_S`."""
        if not only_if_due or self.checkpoints.is_save_due:
            self.checkpoints.save(self.training)

    def run_final_evaluation(self) -> FinalEvaluation:
        """Evaluate the policy for `evaluation.test_episodes` episodes, as a Prefect task."""
        plan, target = self.plan, self._select_evaluation_target()
        problem = self.problem if target.problem is plan.problem else make_problem(target.problem)
        evaluator = PolicyEvaluator(self.workspace, self.run, problem, self.counters.real_steps)
        episode_count = plan.settings.evaluation.test_episodes
        if episode_count is None:
            episode_count = DEFAULT_EVALUATION_EPISODES[get_backend(plan.problem)]
        if not (episode_count and self.problem.has_simulation):
            return FinalEvaluation(target, evaluator, score=None)
        if problem is self.problem:
            environment, policy = self.collector.environment, self.policy
        else:
            environment, policy = self.collector.open_environment(problem), self.policy.adapt_to(problem.spec)
        evaluate = as_task(evaluator.evaluate, name="Final evaluation")
        return FinalEvaluation(
            target, evaluator, evaluate(environment, policy, self.run.name, episode_count, plan.seed)
        )

    def build_result(self, model_uri: str, evaluation: FinalEvaluation) -> PolicyResult:
        """Return the flow's result for the policy that was logged at `model_uri`."""
        plan, counters = self.plan, self.counters
        return PolicyResult(
            **get_result_fields(self.tracker, self.run),
            **evaluation.evaluator.get_result_fields(evaluation.score),
            **evaluation.target.result_fields,
            policy=self.run.name,
            rig=plan.rig_file if plan.stage == "train" else TWIN,
            initial_fit_run=plan.initial_fit.run if plan.initial_fit else None,
            initial_fit_robot_time_s=counters.initial_fit_robot_time_s,
            real_steps=counters.real_steps,
            robot_time_s=counters.total_robot_time_s,
            simulated_steps=counters.simulated_steps,
            expected_success_rate=self.metrics.get_expected_success_rate() if plan.twin else None,
            spoiled_episodes=counters.aborted_episodes,
            dataset=None if plan.budget.is_offline else self.run.dataset_name,
            model_uri=model_uri,
        )

    @property
    def _is_hardware_run(self) -> bool:
        """Whether only hardware transitions count as real. In a run on a twin, the twin's transitions do."""
        if self.plan.stage == "train":
            return get_backend(self.plan.problem) == "hardware"
        return has_rig_episodes(self.input_datasets)

    def _add_input_dataset(self, snapshot: Snapshot) -> None:
        episodes = convert_snapshot(snapshot, self.problem).episodes
        self.training.add_offline_episodes(episodes)
        if snapshot.synthetic:
            self.run.log_dataset(snapshot, "synthetic")
            return
        is_simulated = get_simulated_mask(snapshot, self._is_hardware_run)
        self.run.log_dataset(snapshot, "simulated" if is_simulated.all() else "training")
        real_episodes = episodes.select(~is_simulated)
        self.real_offline_episodes.append(real_episodes)
        self.counters.count_offline_data(real_episodes, episodes.select(is_simulated).steps)

    def _count_initial_fit(self, source: FitSource) -> None:
        """Count the robot time behind a reused fit, except that of the input datasets, which is already counted."""
        counted_s = sum_robot_time_by_run_id(self.input_datasets)
        self.counters.initial_fit_robot_time_s = sum(
            max(0.0, seconds - counted_s.get(run_id, 0)) for run_id, seconds in source.robot_time_s_by_run_id.items()
        )
        self.run.set_tags({"initial_fit_run": source.run})
        self.run.log_metrics({"initial_fit_robot_minutes": self.counters.initial_fit_robot_time_s / 60}, 0)
        console.print(
            f"The run starts from the twin fit of run {source.run}, and counts the robot time recorded for that fit. "
            "For an independent run, set practice.reuse_fit=false."
        )

    def _select_evaluation_target(self) -> EvaluationTarget:
        """An offline run is evaluated as by the flow `evaluate`: on the latest fit of the rig that made its data."""
        problem = self.plan.problem
        if self.plan.stage == "train" or not (problem.rig and problem.rig.identity):
            return EvaluationTarget(problem)
        target = select_target(self.tracker, self.policy, self.run.name, None, TWIN, problem.rules)
        if target.twin_fit_run and target.problem.rig:
            self.run.set_tags(target.tags)
            with self.run.write_artifact("test_rig.yaml") as path:
                path.write_text(to_yaml(target.problem.rig), encoding="utf-8")
        return target

    def _announce_compilation(self) -> None:
        if self.plan.settings.compute.compile and not self.plan.settings.learner:
            log_to_prefect("Compiling the update functions. The first time on a machine, this takes a minute or two.")
            self.show_status("compiling")

    def _finish_iteration(self, metrics: dict[str, float]) -> None:
        self.metrics.add_iteration_metrics(metrics)
        if self.counters.steps:
            self.show_status()
        else:  # No episode is in progress, so a checkpoint is possible.
            self._update_progress(self.counters.iterations, "")
            self.save_checkpoint(only_if_due=True)
