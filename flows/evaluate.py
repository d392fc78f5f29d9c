"""The flow `evaluate`: scores a stored policy on seeded goals."""

from typing import NamedTuple

from ..components.nn.compute import configure_torch
from ..components.rig.spec import RigSpec
from ..components.tasks.catalog import make_problem
from .engine.flow import Work, flow
from .engine.tasks import as_task
from .live.server import open_monitored_environment
from .parameters import EvaluateParameters
from .presets import apply_allowed_overrides
from .steps.evaluation import PolicyEvaluator, add_resume_hint, select_target
from .steps.results import PolicyResult
from .steps.run_context import get_result_fields, start_run
from .tracking.client import TrackingClient
from .tracking.references import StoredPolicy, find_policy
from .workspace import Workspace


@flow(EvaluateParameters)
def evaluate(parameters: EvaluateParameters) -> Work[PolicyResult]:
    tracker = TrackingClient(Workspace(parameters.workspace))
    stored_policy = find_policy(tracker, parameters.run)
    policy = stored_policy.load()
    settings = apply_allowed_overrides(policy.settings, parameters.settings, "task.")
    target = select_target(tracker, policy, stored_policy.name, stored_policy.record, parameters.rig, settings.task)
    spec, training_metrics = target.problem, stored_policy.record.data.metrics if stored_policy.record else {}
    cost = attribute_training_cost(stored_policy, policy.problem.spec.rig, spec.rig)

    def run_evaluation() -> PolicyResult:
        configure_torch(settings.compute)
        problem, step = make_problem(spec), cost.real_steps or 0
        params = {"preset": stored_policy.preset, "policy": stored_policy.name, "episodes": parameters.episodes}
        with start_run(tracker, "evaluate", spec, settings, parameters.seed, **params) as run:
            run.set_tags(stored_policy.tags | target.tags)
            run.log_metrics(cost.metrics, step)
            evaluator = PolicyEvaluator(tracker.workspace, run, problem, step)
            with add_resume_hint(spec), open_monitored_environment(problem, run.name) as environment:
                result = as_task(evaluator.evaluate, name="Evaluate")(
                    environment, policy.adapt_to(spec), stored_policy.name, parameters.episodes, parameters.seed
                )
                run.log_metrics(environment.get_health(), step, "rig/")
            return PolicyResult(
                **get_result_fields(tracker, run),
                **evaluator.get_result_fields(result),
                **target.result_fields,
                **cost._asdict(),
                policy=stored_policy.name if stored_policy.record else parameters.run,
                rig=parameters.rig,
                spoiled_episodes=int(training_metrics.get("spoiled_episodes", 0)),
                dataset=None,
                model_uri=stored_policy.model_uri,
            )

    return run_evaluation


class TrainingCost(NamedTuple):
    """A policy's training cost on the rig that evaluates it. None means unknown."""

    real_steps: int | None
    robot_time_s: float | None
    simulated_steps: int

    @property
    def metrics(self) -> dict[str, float]:
        simulated_metrics: dict[str, float] = {"simulated_steps": self.simulated_steps} if self.simulated_steps else {}
        if self.real_steps is None:
            return simulated_metrics
        return simulated_metrics | {"real_steps": self.real_steps, "robot_minutes": (self.robot_time_s or 0) / 60}


def attribute_training_cost(
    stored_policy: StoredPolicy, trained_on: RigSpec | None, evaluated_on: RigSpec | None
) -> TrainingCost:
    """Count the policy's training steps as real only if the rig `evaluated_on` executed them."""
    run_data = stored_policy.record.data if stored_policy.record else None
    cost = TrainingCost(
        stored_policy.real_steps,
        stored_policy.robot_time_s,
        int(run_data.metrics.get("simulated_steps", 0)) if run_data else 0,
    )
    if not (trained_on and evaluated_on) or evaluated_on.is_twin:
        return cost
    if trained_on.is_twin and trained_on.identity and not run_data:
        return TrainingCost(None, None, 0)  # A policy file does not say whether its steps were simulated.
    has_rig_steps = not trained_on.is_twin or bool(run_data and run_data.tags.get("real_steps_on") == "hardware")
    if has_rig_steps and trained_on.identity == evaluated_on.identity:
        return cost
    if has_rig_steps and not trained_on.simulated:
        return TrainingCost(None, None, cost.simulated_steps)  # Another physical rig executed them.
    return TrainingCost(0, 0.0, cost.simulated_steps + (cost.real_steps or 0))
