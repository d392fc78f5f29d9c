"""The flow `promote`: registers a policy, and makes it champion of its task and rig if it outperforms the incumbent."""

import shlex
from contextlib import ExitStack, closing
from dataclasses import dataclass

from filelock import FileLock

from ..components.durations import format_duration
from ..components.errors import UserError
from ..components.evaluation.comparison import SignTestResult, run_paired_comparison
from ..components.evaluation.episodes import EpisodeResult, EvaluationScore, score_results
from ..components.nn.compute import configure_torch
from ..components.policy.policy import Policy
from ..components.settings import Settings
from ..components.tasks.catalog import TWIN, describe_backend, describe_problem, make_problem, open_environment
from ..components.tasks.compatibility import check_policy_compatible
from ..components.tasks.problem import ProblemSpec
from ..components.tasks.task_environment import TaskEnvironment
from .engine.flow import Work, flow
from .engine.tasks import as_task
from .live.server import open_monitored_environment
from .parameters import PromoteParameters
from .presets import apply_allowed_overrides
from .steps.evaluation import (
    DEFAULT_EVALUATION_EPISODES,
    PolicyEvaluator,
    add_resume_hint,
    select_target,
    to_table_columns,
)
from .steps.fits import IDENTITY_FIELDS
from .steps.progress import show_progress_bar
from .steps.results import FlowResult, describe_target
from .steps.rigs import fetch_rig, find_promotion, resolve_model_name
from .steps.run_context import get_result_fields, start_run
from .tracking.artifacts import fetch_policy
from .tracking.client import TrackingClient
from .tracking.registry import CHALLENGER, format_model_name, get_champion, register_policy
from .workspace import Workspace

MIN_GOAL_COUNT = 5
"""With four goals, the smallest possible p-value of the sign test is 1/16, which is not significant."""


@dataclass(frozen=True, kw_only=True)
class PromotionResult(FlowResult):
    """The result of `promote`. In field names, `holder` is the incumbent champion and `spoiled` means aborted."""

    model: str
    version: int
    promoted: bool
    challenger: str
    holder: str | None
    """The incumbent's run. Without an incumbent, this and the fields that compare against it are None."""
    scored_on: str
    simulated: bool
    twin_fit_run: str | None
    holder_twin_goals: int
    """The number of goals evaluated on the incumbent's twin, if it was promoted on another fit of the rig."""
    goals: int
    success_rate: float | None
    mean_return: float
    holder_success_rate: float | None
    holder_mean_return: float | None
    wins: int | None
    losses: int | None
    p_value: float | None
    spoiled_episodes: int
    """The challenger's episodes that a fault aborted. Each counts as a failure."""
    holder_spoiled_episodes: int | None
    test_robot_time_s: float

    @property
    def rows(self) -> list[tuple[str, str]]:
        challenger_score = self._format_score(self.success_rate, self.mean_return, self.spoiled_episodes)
        target = describe_target(self.scored_on, self.simulated, self.twin_fit_run)
        if self.holder_twin_goals:
            target = f"in total, with {self.holder_twin_goals} goals on the incumbent's twin and the others {target}"
        rows = [("Challenger", f"{self.challenger}: {challenger_score} {target}")]
        if self.holder:
            incumbent_score = self._format_score(
                self.holder_success_rate, self.holder_mean_return, self.holder_spoiled_episodes
            )
            rows.append(("Incumbent", f"{self.holder}: {incumbent_score}"))
            rows.append(("Sign test", f"{self.wins} goals won, {self.losses} lost; p = {self.p_value:.3f}"))
        if self.scored_on == "hardware":
            rows.append(("Robot time", format_duration(self.test_robot_time_s)))
        return rows

    @property
    def outcome(self) -> str:
        status = "is the champion" if self.promoted else "is registered, and the incumbent remains champion"
        return f"Version {self.version} of {self.model} {status}."

    @property
    def summary(self) -> str:
        if not self.holder:
            headline = f"{self.challenger} had no incumbent to compare with."
        elif self.promoted:
            headline = f"{self.challenger} is significantly better than {self.holder}."
        else:
            headline = f"{self.challenger} is not significantly better than {self.holder}."
        return " ".join([headline, self.outcome, *(f"{label}: {text}." for label, text in self.rows)])

    def _format_score(self, success_rate: float | None, mean_return: float | None, aborted_count: int | None) -> str:
        note = f" ({aborted_count} aborted)" if aborted_count else ""
        if success_rate is None:
            return f"mean return {mean_return:.1f} over {self.goals} episodes{note}"
        return f"{round(success_rate * self.goals)}/{self.goals}{note}"


@dataclass(frozen=True)
class _PromotionScores:
    challenger_score: EvaluationScore
    robot_time_s: float
    incumbent_score: EvaluationScore | None = None
    sign_test: SignTestResult | None = None
    holder_twin_goals: int = 0


@flow(PromoteParameters)
def promote(parameters: PromoteParameters) -> Work[PromotionResult]:
    workspace = Workspace(parameters.workspace)
    tracker = TrackingClient(workspace)
    record = tracker.repository.find_run(parameters.run)
    policy, challenger = fetch_policy(tracker, record), record.info.run_name
    settings = apply_allowed_overrides(Settings(), parameters.settings, "task.")
    target = select_target(tracker, policy, challenger, record, parameters.rig, settings.task)
    spec = target.problem
    if "model_uri" not in record.data.tags:
        resume_command = shlex.join(["griplab", "resume", challenger])
        raise UserError(f"The run {challenger} stopped before it logged its policy. Try `{resume_command}`.")
    if record.info.status == "RUNNING":
        raise UserError(f"The run {challenger} is still running, so its policy may change. Promote it once it ends.")
    name = resolve_model_name(tracker, spec)
    goal_count = parameters.episodes or DEFAULT_EVALUATION_EPISODES[target.backend]
    if champion_version := get_champion(tracker.client, name):
        if champion_version.run_id == record.info.run_id:
            raise UserError(f"The policy of {challenger} is already the champion of {name}.")
        if goal_count < MIN_GOAL_COUNT:
            raise UserError(
                f"episodes: the sign test cannot be significant with {goal_count} goals. Use at least {MIN_GOAL_COUNT}."
            )
    # With a fixed seed, repeated promotions would overfit to one set of goals.
    seed = int(record.info.run_id[:4], 16) if parameters.seed is None else parameters.seed

    def run_promotion() -> PromotionResult:
        configure_torch(settings.compute)
        params = {"preset": record.data.tags.get("preset"), "policy": challenger, "episodes": goal_count}
        lock_name = format_model_name(tracker.config.registry_name, spec)[:100]
        with ExitStack() as stack:
            # Serialize promotions of one model.
            stack.enter_context(FileLock(workspace.make_state_directory("registry") / f"{lock_name}.lock"))
            name = resolve_model_name(tracker, spec)  # Another rig may have claimed the name since validation.
            run = stack.enter_context(start_run(tracker, "promote", spec, settings, seed, **params, model=name))
            run.set_tags(target.tags)
            version = str(register_policy(tracker.client, name, record).version)
            champion_version = get_champion(tracker.client, name)
            tracker.client.set_registered_model_alias(name, CHALLENGER, version)
            incumbent_run = champion_version and tracker.client.get_run(champion_version.run_id or "")
            policy_names = {policy: challenger}
            if incumbent_run:
                incumbent_policy = fetch_policy(tracker, incumbent_run)
                check_policy_compatible(f"The champion of {name}", incumbent_policy.problem.spec, spec)
                policy_names[incumbent_policy] = incumbent_run.info.run_name
            incumbent_twin = find_incumbent_twin(tracker, name, spec) if parameters.rig == TWIN else None
            evaluator = PolicyEvaluator(
                workspace, run, make_problem(spec), int(record.data.metrics.get("real_steps", 0))
            )
            with (
                add_resume_hint(spec),
                open_monitored_environment(evaluator.problem, run.name) as environment,
            ):
                if incumbent_run:
                    comparison = as_task(compare_policies, name="Compare policies")(
                        evaluator, environment, incumbent_twin, policy_names, goal_count, seed
                    )
                else:
                    comparison = as_task(evaluate_first_policy, name="Evaluate")(
                        evaluator, environment, policy_names, goal_count, seed
                    )
            challenger_score, incumbent_score = comparison.challenger_score, comparison.incumbent_score
            sign_test = comparison.sign_test
            promoted = not sign_test or sign_test.is_significant
            run.set_tags({"policy_run_id": record.info.run_id, "promoted": str(promoted).lower()})
            run.set_version_score(
                name, version, challenger_score.to_metrics(), challenger_score.episodes, describe_backend(spec)
            )
            if promoted:
                run.set_champion_alias(
                    name, version, instead_of=str(champion_version.version) if champion_version else None
                )
        return PromotionResult(
            **get_result_fields(tracker, run),
            model=name,
            version=int(version),
            promoted=promoted,
            challenger=challenger,
            holder=incumbent_run.info.run_name if incumbent_run else None,
            scored_on=target.backend,
            **target.result_fields,
            holder_twin_goals=comparison.holder_twin_goals,
            goals=challenger_score.episodes,
            success_rate=challenger_score.success_rate,
            mean_return=challenger_score.mean_return,
            holder_success_rate=incumbent_score.success_rate if incumbent_score else None,
            holder_mean_return=incumbent_score.mean_return if incumbent_score else None,
            wins=sign_test.wins if sign_test else None,
            losses=sign_test.losses if sign_test else None,
            p_value=sign_test.p_value if sign_test else None,
            spoiled_episodes=challenger_score.aborted_episodes,
            holder_spoiled_episodes=incumbent_score.aborted_episodes if incumbent_score else None,
            test_robot_time_s=comparison.robot_time_s,
        )

    return run_promotion


def evaluate_first_policy(
    evaluator: PolicyEvaluator,
    environment: TaskEnvironment,
    policy_names: dict[Policy, str],
    goal_count: int,
    seed: int,
) -> _PromotionScores:
    """Evaluate the challenger alone, for a task and rig that have no champion yet."""
    ((policy, name),) = policy_names.items()
    challenger_score = evaluator.evaluate(environment, policy.adapt_to(evaluator.problem.spec), name, goal_count, seed)
    return _PromotionScores(challenger_score, challenger_score.robot_time_s)


def find_incumbent_twin(tracker: TrackingClient, name: str, problem: ProblemSpec) -> ProblemSpec | None:
    """Return `problem` on the twin on which the champion of `name` was promoted, if that is another fit of the rig."""
    promotion = find_promotion(tracker, name) if problem.rig and problem.rig.identity else None
    if not (promotion and problem.rig):
        return None
    twin = fetch_rig(tracker, promotion).model_copy(update=problem.rig.model_dump(include=IDENTITY_FIELDS))
    return None if twin == problem.rig else describe_problem(problem.layout.task, twin, problem.rules, problem.view)


def compare_policies(
    evaluator: PolicyEvaluator,
    environment: TaskEnvironment,
    incumbent_twin: ProblemSpec | None,
    policy_names: dict[Policy, str],
    goal_count: int,
    seed: int,
) -> _PromotionScores:
    """Evaluate the challenger and the incumbent, in the order of `policy_names`, on the same goals.

    A policy scores higher on the fit that it was trained on, so half of the goals use `incumbent_twin`, if set.
    """
    has_success, run = evaluator.problem.layout.has_success, evaluator.run
    holder_twin_goals = goal_count // 2 if incumbent_twin else 0
    episode_results: tuple[list[EpisodeResult], list[EpisodeResult]] = ([], [])
    robot_time_s = 0.0
    with ExitStack() as stack:
        parts = [(environment, goal_count - holder_twin_goals)]
        if incumbent_twin:
            parts.append(
                (stack.enter_context(closing(open_environment(make_problem(incumbent_twin)))), holder_twin_goals)
            )
        advance = stack.enter_context(show_progress_bar("Comparing", goal_count, "goals"))
        for index, (part_environment, part_goal_count) in enumerate(parts):
            policies = {policy.adapt_to(part_environment.problem.spec): name for policy, name in policy_names.items()}
            challenger, incumbent = policies
            with evaluator.open_episode_evaluator(
                part_environment, policies, part_goal_count, seed
            ) as episode_evaluator:
                results = run_paired_comparison(
                    episode_evaluator,
                    challenger,
                    incumbent,
                    part_goal_count,
                    seed + index,
                    has_success,
                    lambda completed_count: advance(len(episode_results[0]) + completed_count, ""),
                )
            robot_time_s += episode_evaluator.counters.robot_time_s
            for side, part_results in zip(episode_results, results, strict=True):
                side.extend(part_results)
    challenger_score, incumbent_score = (score_results(side, has_success) for side in episode_results)
    sign_test = SignTestResult.from_results(*episode_results, has_success)
    run.log_metrics(challenger_score.to_metrics(), evaluator.step, "test/")
    run.log_metrics(incumbent_score.to_metrics(), evaluator.step, "holder/")
    run.log_metrics(
        {"wins": sign_test.wins, "losses": sign_test.losses, "p_value": sign_test.p_value}, evaluator.step, "contest/"
    )
    columns_by_role = {
        "challenger": to_table_columns(episode_results[0]),
        "holder": to_table_columns(episode_results[1]),
    }
    column_keys = [(role, name) for role in columns_by_role for name in ("success", "return")]
    column_keys += [(role, "spoiled") for role in columns_by_role]
    evaluator.log_table("contest.csv", {f"{role}_{name}": columns_by_role[role][name] for role, name in column_keys})
    return _PromotionScores(challenger_score, robot_time_s, incumbent_score, sign_test, holder_twin_goals)
