"""The training pipeline, and the flows `train` and `resume`. The offline flows run the same pipeline.

    load datasets
    for each round:
        collect episodes; during every robot step, run one training iteration:
            train the world model -> generate rollouts -> train TD3
        evaluate periodically
        twin-first only: identify the twin -> train in simulation -> evaluate in simulation
    log weights -> final evaluation

Parameters are validated beforehand, in `steps.plan` and `steps.resuming`.
"""

from collections.abc import Sequence

from ..components.store.dataset import Snapshot
from .engine.flow import Work, flow
from .engine.tasks import as_task, log_to_prefect
from .parameters import ResumeParameters, TrainParameters
from .steps.checkpoints import CheckpointStore
from .steps.plan import InputDataset, TrainingJob, TrainingPlan, plan_training, start_training_run
from .steps.results import PolicyResult
from .steps.resuming import continue_run, plan_restart, plan_resume
from .steps.runner import TrainingRunner
from .steps.schedule import FixedSchedule, Round, RoundSchedule, TwinFirstSchedule
from .steps.twin_first import PoorFitError, TwinStages
from .tracking.client import TrackingClient
from .tracking.run import TrackedRun
from .workspace import Workspace


def run_pipeline(runner: TrainingRunner, schedule: RoundSchedule) -> PolicyResult:
    """Run the stages of `runner` as Prefect tasks, in the rounds of `schedule`. A resumed run skips finished rounds."""
    with runner.manage_resources():
        as_task(runner.load_data, name="Load datasets" if runner.plan.budget.is_offline else "Train on stored data")()

        upstream_tasks = None  # Overrides the link to the previous task: nothing depends on a periodic evaluation.
        with runner.show_training_progress():
            for round_ in schedule.list_rounds():
                if schedule.is_pending(round_):
                    task_name = f"{round_.title}: {schedule.describe_stages()}"
                    as_task(collect_and_train, name=task_name, after=upstream_tasks)(runner, schedule, round_)
                    upstream_tasks = [task_name]
                    if runner.is_periodic_evaluation_due:
                        task_name = f"Periodic evaluation, round {round_.number}"
                        as_task(runner.metrics.run_periodic_evaluation, name=task_name)()
                if schedule.is_identification_due(round_):
                    identify_and_train_in_simulation(runner, round_)
                    upstream_tasks = None
            runner.training.run_pending_iterations()  # Training lags one step behind collection.
        runner.save_checkpoint()
        runner.metrics.flush_iteration_metrics()

        model_uri = as_task(runner.metrics.log_weights, name="Log weights", after=upstream_tasks)()
        collected_data = runner.collector.log_dataset()
        evaluation = runner.run_final_evaluation()
    if collected_data:
        runner.metrics.log_learning_curve([*runner.real_offline_episodes, collected_data.episodes], evaluation.score)
    return runner.build_result(model_uri, evaluation)


def collect_and_train(runner: TrainingRunner, schedule: RoundSchedule, round_: Round) -> None:
    """Collect episodes and train until the round ends.

    Each training iteration (`Learner.run_iteration`) trains the world model, generates rollouts with it, and trains
    TD3 on real and synthetic transitions. `TrainingLoop.run_episode` runs one iteration during each robot step.
    """
    runner.metrics.start_round()
    if runner.plan.budget.is_offline:
        runner.training.run_pending_iterations(iteration_limit=round_.end)
    else:
        while schedule.is_pending(round_):
            runner.collector.collect_episode()
            runner.show_status()
            runner.save_checkpoint(only_if_due=True)
        runner.collector.merge_dataset()
    runner.save_checkpoint()
    log_to_prefect(runner.metrics.format_round_summary(round_.title))


def identify_and_train_in_simulation(runner: TrainingRunner, round_: Round) -> None:
    """Identify the twin from all real transitions, then train and evaluate in twins sampled from the posterior.

    Raises:
        PoorFitError: No fit explains the rig.
        RunStopped: The fit shows that the object does not move, or that the torque limit is too low for the task.
    """
    runner.collector.release_hardware()
    runner.training.run_pending_iterations()
    twin = TwinStages(runner)
    posterior = as_task(twin.identify_twin, name=f"Identify twin, round {twin.round_number}")()
    if twin.is_fit_usable:
        as_task(twin.train_in_simulation, name=f"Train in simulation, round {twin.round_number}")(posterior)
        if runner.problem.layout.has_success:
            as_task(twin.evaluate_in_simulation, name=f"Evaluate in simulation, round {twin.round_number}")(posterior)
    runner.save_checkpoint()
    twin.check_stop_conditions(posterior, is_last_round=round_.end == runner.plan.budget.size)


def execute_plan(
    tracker: TrackingClient, run: TrackedRun, plan: TrainingPlan, input_datasets: Sequence[Snapshot]
) -> PolicyResult:
    """Run the pipeline for `plan` in `run`. A twin-first plan falls back to dyna if no fit explains the rig."""
    if plan.twin:
        runner = TrainingRunner(tracker, run, plan, input_datasets)
        try:
            return run_pipeline(runner, TwinFirstSchedule(plan, runner.training))
        except PoorFitError:
            runner.checkpoints.delete()  # The new learner then trains on every stored step, as if collecting it.
            run.set_tags({"went_on_as": "dyna"})
            plan = plan.model_copy(update={"settings": plan.without_twin, "twin": None, "without_twin": None})
    runner = TrainingRunner(tracker, run, plan, input_datasets)
    return run_pipeline(runner, FixedSchedule(plan, runner.training))


def start_training(job: TrainingJob) -> PolicyResult:
    """Execute `job` in a new MLflow run."""
    plan = job.plan.model_copy(
        update={
            "data": tuple(map(InputDataset.from_snapshot, job.input_datasets)),
            "problem": job.initial_weights.problem if job.initial_weights else job.plan.problem,
        }
    )
    with start_training_run(job.tracker, plan, **job.run_params) as run:
        if job.initial_weights:
            CheckpointStore(job.tracker.workspace, run.id).save_initial_weights(job.initial_weights)
        return execute_plan(job.tracker, run, plan, job.input_datasets)


@flow(TrainParameters)
def train(parameters: TrainParameters) -> Work[PolicyResult]:
    job = plan_training(parameters)
    return lambda: start_training(job)


@flow(ResumeParameters)
def resume(parameters: ResumeParameters) -> Work[PolicyResult]:
    tracker = TrackingClient(Workspace(parameters.workspace))
    record = tracker.repository.find_run(parameters.run)
    plan, input_datasets, motion_change = plan_resume(tracker.workspace, record, parameters)

    def resume_training() -> PolicyResult:
        if motion_change:
            return start_training(plan_restart(tracker, record, plan, motion_change))
        with continue_run(tracker, record, plan, has_more_steps=bool(parameters.steps)) as run:
            return execute_plan(tracker, run, plan, input_datasets)

    return resume_training
