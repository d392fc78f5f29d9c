"""The result types of the flows. `--json` prints their fields."""

from dataclasses import dataclass

from ...components.durations import format_duration
from ...components.evaluation.statistics import Interval
from ...components.world_model.accuracy import ModelAccuracy


def describe_target(backend: str, simulated: bool, twin_fit_run: str | None) -> str:
    """Return the phrase that says where a policy acted, such as "on the rig"."""
    if backend == "hardware":
        return "on the simulated rig" if simulated else "on the rig"
    if backend == "gym":
        return "in the environment"
    return f"on the twin fitted by {twin_fit_run} (simulated)" if twin_fit_run else "on the twin (simulated)"


@dataclass(frozen=True, kw_only=True)
class FlowResult:
    """Identifies a flow's MLflow run. `artifacts` is the URI of its artifact directory."""

    run: str
    run_id: str
    tracking_uri: str
    artifacts: str


@dataclass(frozen=True, kw_only=True)
class PolicyResult(FlowResult):
    """The result of training or evaluating a policy. Fields that start with `test_` describe the final evaluation.

    Scores are None if it was not evaluated. `success_rate` is also None if the task has no success criterion.
    """

    task: str
    scored_on: str | None
    """`twin`, `gym`, or `hardware` for any rig with `hardware:` or `driver:`."""
    simulated: bool
    """Whether the evaluation used no physical rig."""
    twin_fit_run: str | None
    """The run that fitted the twin, if the evaluation used a fitted twin."""
    policy: str
    """The run or file to pass as RUN to use the policy."""
    rig: str | None
    """The value of `--rig` that selects the same rig, or None if unknown."""
    test_episodes: int
    success_rate: float | None
    success_interval: Interval | None
    mean_return: float | None
    return_interval: Interval | None
    test_robot_time_s: float
    test_spoiled_episodes: int
    """The number of evaluation episodes that a fault aborted."""
    test_dataset: str | None
    """The dataset that stores the evaluation episodes, on hardware."""
    real_steps: int | None
    """The training transitions from the run's rig, including offline data. None if a policy file does not record it."""
    robot_time_s: float | None
    """The robot time of those steps, including resets, invalid steps, cooling and the data of a reused fit."""
    initial_fit_run: str | None = None
    """The run whose stored fit this run started from."""
    initial_fit_robot_time_s: float = 0.0
    """The part of `robot_time_s` that the rig spent on the data behind that fit."""
    simulated_steps: int = 0
    """The transitions that a twin generated instead of the rig."""
    expected_success_rate: float | None = None
    """The policy's success rate in the twins that were fitted to the rig."""
    spoiled_episodes: int = 0
    """The number of training episodes that an invalid step aborted."""
    dataset: str | None
    model_uri: str | None

    @property
    def score(self) -> str:
        if self.scored_on is None:
            return f"not scored: there is no simulation of {self.task} here, or evaluation.test_episodes is 0"
        target, count = describe_target(self.scored_on, self.simulated, self.twin_fit_run), self.test_episodes
        if self.success_rate is not None and self.success_interval:
            low, high = self.success_interval
            return (
                f"{round(self.success_rate * count)}/{count} {target}; 95 % interval {low * 100:.0f}-{high * 100:.0f} %"
            )
        interval = "; 95 % interval {:.1f} to {:.1f}".format(*self.return_interval) if self.return_interval else ""
        return f"mean return {self.mean_return:.1f} over {count} episodes {target}{interval}"

    @property
    def cost(self) -> str | None:
        if self.real_steps is None or self.robot_time_s is None:
            return None
        simulated = f", plus {self.simulated_steps:,} simulated steps" if self.simulated_steps else ""
        run_time_s = self.robot_time_s - self.initial_fit_robot_time_s
        run_cost = f"{format_duration(run_time_s)} for {self.real_steps:,} real steps{simulated}"
        if not self.initial_fit_robot_time_s:
            return run_cost
        reused_cost = f"{format_duration(self.initial_fit_robot_time_s)} for the fit reused from {self.initial_fit_run}"
        return f"{format_duration(self.robot_time_s)} in total: {reused_cost}, and {run_cost}"

    @property
    def summary(self) -> str:
        aborted = f" Aborted evaluation episodes: {self.test_spoiled_episodes}." if self.test_spoiled_episodes else ""
        return f"Score: {self.score}.{aborted}" + (f" Robot time: {self.cost}." if self.cost else "")


@dataclass(frozen=True, kw_only=True)
class DatasetResult(FlowResult):
    """The result of writing to a dataset. The counts cover only what this run added."""

    dataset: str
    synthetic: bool
    simulated: bool = True
    """Whether the episodes involved no physical rig."""
    episodes: int
    steps: int
    success_rate: float | None
    robot_time_s: float
    spoiled_episodes: int = 0

    @property
    def added(self) -> str:
        counts = {"synthetic rollout" if self.synthetic else "episode": self.episodes, "step": self.steps}
        return ", ".join(f"{count:,} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items())

    @property
    def summary(self) -> str:
        return f"Added to {self.dataset}: {self.added}."


@dataclass(frozen=True, kw_only=True)
class ModelResult(FlowResult):
    """The result of `fit-model`. `accuracy` is measured on held-out episodes."""

    datasets: list[str]
    real_steps: int
    simulated_steps: int
    accuracy: ModelAccuracy
    uncertainty: str

    @property
    def calibration(self) -> str:
        return f"{self.uncertainty}: its 90 % intervals covered {self.accuracy.coverage[0.9]:.0%} of outcomes"

    @property
    def summary(self) -> str:
        return f"On {self.accuracy.overall.steps:,} held-out steps, the model's uncertainty is {self.calibration}."
