"""The flows `fit-model`, which trains a world model, and `imagine`, which stores its rollouts as a dataset."""

import numpy as np
import torch

from ..components.errors import UserError
from ..components.learning.learner import Learner, is_held_out
from ..components.learning.model_fit import (
    MAX_UPDATES,
    UPDATES_PER_CALL,
    fit_with_early_stopping,
    fit_with_fixed_updates,
    has_validation_data,
)
from ..components.nn.compute import configure_torch
from ..components.policy.policy import Policy
from ..components.seeds import RandomStream, make_torch_rng
from ..components.settings import Settings
from ..components.store.dataset import Snapshot
from ..components.tasks.catalog import inherit_encoding, make_origin, make_problem
from ..components.tasks.compatibility import check_model_compatible, convert_snapshot
from ..components.tasks.problem import Steps
from ..components.tasks.task import Rules
from ..components.world_model.custom import make_world_model
from ..components.world_model.ensemble import WorldModel
from ..components.world_model.rollouts import Rollouts, generate_rollouts
from .engine.flow import Work, flow
from .engine.tasks import as_task
from .parameters import FitModelParameters, ImagineParameters
from .presets import apply_allowed_overrides
from .steps.inputs import (
    describe_common_problem,
    load_compatible_policy,
    read_datasets,
    resolve_dataset_settings,
    validate_user_settings,
)
from .steps.progress import show_progress_bar
from .steps.results import DatasetResult, ModelResult
from .steps.rigs import get_simulated_mask, has_rig_episodes, select_single_rig
from .steps.run_context import get_result_fields, log_model_accuracy, log_rollout_sample, start_run
from .tracking.artifacts import fetch_weights, log_world_model
from .tracking.client import TrackingClient
from .tracking.run import TrackedRun
from .workspace import Workspace

DEFAULT_UPDATE_BOUNDS = (1000, 20_000)
"""Without validation data, the update count is that of online training on the same data, clipped to these bounds."""
ROLLOUT_BATCH_SIZE = 2000


@flow(FitModelParameters)
def fit_model(parameters: FitModelParameters) -> Work[ModelResult]:
    workspace = Workspace(parameters.workspace)
    snapshots = [select_single_rig(workspace, snapshot) for snapshot in read_datasets(workspace, parameters.datasets)]
    settings = resolve_dataset_settings(parameters.preset, snapshots[0], parameters.task, parameters.settings)
    if settings.learner or not settings.model.updates_per_step:
        raise UserError(
            f"{settings.learner or 'The preset ' + parameters.preset} has no world model. Use dyna or paper-mbrl."
        )
    spec = describe_common_problem(snapshots, settings, task=parameters.task)
    step_count = sum(snapshot.episodes.steps for snapshot in snapshots)
    validate_user_settings(settings, spec, UPDATES_PER_CALL, step_count)
    if sum(len(snapshot.episodes) for snapshot in snapshots) < 2:
        raise UserError("datasets: at least 2 episodes are required, since one is held out. Collect more episodes.")
    tracker = TrackingClient(workspace)
    simulated_steps = sum(
        snapshot.episodes.select(get_simulated_mask(snapshot, has_rig_episodes(snapshots))).steps
        for snapshot in snapshots
    )

    def train_and_evaluate() -> ModelResult:
        configure_torch(settings.compute)
        params = {"preset": parameters.preset, "updates": parameters.updates}
        with start_run(tracker, "fit-model", spec, settings, parameters.seed, **params) as run:
            learner = Learner(Policy(make_problem(spec), settings, parameters.seed))
            real_steps = step_count - simulated_steps
            model = as_task(train_world_model, name="Train world model")(
                run, learner, snapshots, parameters.updates, parameters.seed
            )
            log_world_model(run, model)
            run.log_metrics({"real_steps": real_steps, "simulated_steps": simulated_steps}, real_steps)
            evaluate_model = as_task(log_model_accuracy, name="Evaluate world model")
            accuracy = evaluate_model(run, model, learner.held_out_buffer.get_all(), real_steps, with_figure=True)
            return ModelResult(
                **get_result_fields(tracker, run),
                datasets=parameters.datasets,
                real_steps=real_steps,
                simulated_steps=simulated_steps,
                accuracy=accuracy,
                uncertainty=accuracy.uncertainty,
            )

    return train_and_evaluate


def train_world_model(
    run: TrackedRun, learner: Learner, snapshots: list[Snapshot], updates: int | None, seed: int
) -> WorldModel:
    """Train the ensemble of `learner` on `snapshots` by negative log-likelihood, and return it.

    If `updates` is None and there is enough validation data, training uses early stopping.
    """
    episode_count, training_batches, settings = 0, [], learner.settings.model
    for snapshot in snapshots:
        episodes = convert_snapshot(snapshot, learner.problem).episodes
        learner.add_episodes(episodes, episode_count)
        held_out_mask = is_held_out(episode_count + episodes.episode_indices, settings.hold_out_every)
        training_batches.append(learner.problem.to_transitions(episodes)[~held_out_mask])
        episode_count += len(episodes)
        run.log_dataset(snapshot, "training")
    learner.fit_normalizers()
    if not (updates or has_validation_data(learner)):
        updates = int(np.clip(sum(map(len, training_batches)) * settings.updates_per_step, *DEFAULT_UPDATE_BOUNDS))
    with show_progress_bar("Fitting", updates or MAX_UPDATES, "updates") as advance:

        def on_updates(update_count: int, metrics: dict[str, float]) -> None:
            run.log_metrics(metrics, update_count)
            advance(update_count, f"loss {metrics['model/loss']:.2f}")

        if updates:
            fit_with_fixed_updates(learner, updates, seed, on_updates)
        else:
            fit_with_early_stopping(learner, Steps.join(training_batches), seed, on_updates)
    assert learner.policy.model
    return learner.policy.model


@flow(ImagineParameters)
def imagine(parameters: ImagineParameters) -> Work[DatasetResult]:
    workspace, into, seed = Workspace(parameters.workspace), parameters.into, parameters.seed
    workspace.store.check_name_available(into)
    source = select_single_rig(workspace, read_datasets(workspace, [parameters.dataset])[0])
    tracker = TrackingClient(workspace)
    model_record = tracker.repository.find_run(parameters.model)
    saved = fetch_weights(tracker, model_record, "world model")
    is_same_task = saved.problem.layout.task == (parameters.task or source.layout.task)
    rules = saved.problem.rules if is_same_task else Rules()
    base_settings = Settings(view=saved.problem.view, task=rules, model=saved.settings.model.resolve_for(saved.problem))
    settings = apply_allowed_overrides(
        base_settings, parameters.settings, "imagination.length", "imagination.noise", "imagination.average_members"
    )
    spec = describe_common_problem([source], settings, task=parameters.task)
    check_model_compatible("The world model", saved.problem, spec)
    model = make_world_model(make_problem(inherit_encoding(saved.problem, spec)), settings.model, torch.Generator())
    saved.copy_into(model.state_dict(), "The world model")
    actor, actor_name = (
        load_compatible_policy(tracker, parameters.policy, spec) if parameters.policy else (None, "random")
    )

    def write_rollouts() -> DatasetResult:
        configure_torch(settings.compute)
        params = {
            "model": model_record.info.run_name,
            "policy": actor_name,
            "rollouts": parameters.rollouts,
            "into": into,
        }
        with start_run(tracker, "imagine", spec, settings, seed, **params) as run:
            run.log_dataset(source, "starts")
            problem = model.problem
            origin = make_origin(problem, run.id, actor_name)
            with workspace.store.create_atomically(into, problem.layout, synthetic=True) as dataset:
                for batch in as_task(sample_model_rollouts, name="Generate rollouts")(
                    model, actor, source, parameters.rollouts, settings, seed
                ):
                    dataset.append(batch.to_episodes(problem), origin)
                dataset.merge()
            log_rollout_sample(run, problem, batch)
            output = workspace.store.open(into).read()
            run.log_dataset(output, "synthetic output")
            metrics = {"steps": output.episodes.steps, "reward": float(output.episodes.rewards.mean())}
            run.log_metrics(metrics, source.episodes.steps, "imagination/")
            return DatasetResult(
                **get_result_fields(tracker, run),
                dataset=into,
                synthetic=True,
                episodes=len(output.episodes),
                steps=output.episodes.steps,
                success_rate=None,
                robot_time_s=0.0,
            )

    return write_rollouts


def sample_model_rollouts(
    model: WorldModel, policy: Policy | None, source: Snapshot, count: int, settings: Settings, seed: int
) -> list[Rollouts]:
    """Generate `count` rollouts from states sampled uniformly from `source`. Without `policy`, actions are random."""
    problem, rng = model.problem, make_torch_rng(seed, RandomStream.LEARNING)
    transitions = problem.to_transitions(convert_snapshot(source, problem).episodes)

    def select_action(state: torch.Tensor, goal: torch.Tensor) -> torch.Tensor:
        if policy:  # Its state encoding may differ from the model's, so convert via observations.
            return policy.networks.act(policy.problem.encoder.to_state(problem.encoder.to_observation(state)), goal)
        return torch.rand(len(state), problem.layout.action_size, generator=rng) * 2 - 1

    rollout_settings = settings.imagination if policy else settings.imagination.model_copy(update={"noise": 0})
    start_indices = torch.randint(len(transitions), (count,), generator=rng)
    starts = (transitions[indices] for indices in start_indices.split(ROLLOUT_BATCH_SIZE))
    return [generate_rollouts(model, select_action, start.state, start.goal, rollout_settings, rng) for start in starts]
