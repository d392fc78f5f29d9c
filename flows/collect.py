"""The flow `collect`, which appends episodes to a dataset without training."""

from mlflow.entities import Run as RunRecord

from ..components.collect import make_random_actor, run_episode
from ..components.nn.compute import configure_torch
from ..components.policy.policy import Policy
from ..components.seeds import RandomStream, make_numpy_rng
from ..components.settings import Settings
from ..components.tasks.catalog import describe_problem, is_simulated, make_problem
from ..components.tasks.task_environment import TaskEnvironment
from .engine.flow import Work, flow
from .engine.tasks import as_task
from .live.server import open_monitored_environment
from .parameters import CollectParameters
from .presets import apply_allowed_overrides
from .steps.inputs import load_compatible_policy
from .steps.progress import show_progress_bar
from .steps.recording import CountingRecorder, validate_output_dataset
from .steps.results import DatasetResult
from .steps.run_context import get_result_fields, start_run
from .tracking.client import TrackingClient
from .workspace import Workspace


@flow(CollectParameters)
def collect(parameters: CollectParameters) -> Work[DatasetResult]:
    return prepare_collection(parameters)


def prepare_collection(parameters: CollectParameters, stopped_run: RunRecord | None = None) -> Work[DatasetResult]:
    """Validate `parameters` and return the function that collects, in `stopped_run` or else in a new run."""
    workspace = Workspace(parameters.workspace)
    settings = apply_allowed_overrides(Settings(), parameters.settings, "task.", "exploration.noise")
    spec = describe_problem(parameters.task, parameters.rig, settings.task)
    validate_output_dataset(workspace, parameters.into, spec)
    tracker = TrackingClient(workspace)
    policy, policy_name = (
        load_compatible_policy(tracker, parameters.policy, spec) if parameters.policy else (None, "random")
    )

    def run_collection() -> DatasetResult:
        configure_torch(settings.compute)
        problem = make_problem(spec)
        run_params = {"episodes": parameters.episodes, "into": parameters.into, "policy": policy_name}
        with (
            tracker.lifecycle.reopen_run(stopped_run)
            if stopped_run
            else start_run(tracker, "collect", spec, settings, parameters.seed, **run_params)
        ) as run:
            with open_monitored_environment(problem, run.name) as environment:
                recorder = CountingRecorder(workspace, parameters.into, problem, run, policy_name)
                if stopped_run:
                    recorder.count_stored_episodes()
                collect_task = as_task(collect_episodes, name="Collect")
                collect_task(parameters, environment, recorder, policy, settings.exploration.noise)
            recorder.log_dataset("output")
            counters = recorder.counters
            return DatasetResult(
                **get_result_fields(tracker, run),
                dataset=parameters.into,
                synthetic=False,
                simulated=is_simulated(spec),
                episodes=counters.episodes,
                steps=counters.real_steps,
                success_rate=counters.successes / counters.episodes if problem.layout.has_success else None,
                robot_time_s=counters.total_robot_time_s,
                spoiled_episodes=counters.aborted_episodes,
            )

    return run_collection


def collect_episodes(
    parameters: CollectParameters,
    environment: TaskEnvironment,
    recorder: CountingRecorder,
    policy: Policy | None,
    exploration_noise: float,
) -> None:
    """Record `parameters.episodes` episodes of `policy` with `exploration_noise`, or of random actions without one."""
    counters, layout = recorder.counters, recorder.problem.layout
    initial_count = counters.episodes
    has_complete_episode = initial_count > 0
    with show_progress_bar("Collecting", parameters.episodes, "episodes") as update_progress:
        # While every episode is aborted, continue until the rig recovers or `run_episode` raises RigFault.
        while counters.episodes < parameters.episodes or not has_complete_episode:
            episode_index = len(recorder.dataset)
            rng = make_numpy_rng(parameters.seed, RandomStream.EXPLORATION, episode_index)
            if policy:
                actor = policy.make_exploration_actor(exploration_noise, rng)
            else:
                actor = make_random_actor(layout.action_size, rng)
            goal_rng = make_numpy_rng(parameters.seed, RandomStream.GOALS, episode_index)
            reset_result = environment.reset(goal_rng, reseed=counters.episodes == initial_count)
            if run_episode(environment, reset_result, actor, recorder.record_episode, counters=counters):
                has_complete_episode = True
            recorder.run.log_metrics(environment.get_health(), counters.real_steps, "rig/")
            update_progress(counters.episodes, counters.format_status(layout.has_success))
