"""Hyperparameters. The defaults are the preset `dyna`, and other presets only override values.

Field names are stored in run files, and field docstrings are shown to users as help. A real step is an environment step
on the run's rig, as opposed to a model-generated or simulated one.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from .config import Config
from .nn.compute import ComputeSettings
from .nn.network import Norm
from .tasks.problem import ProblemSpec
from .tasks.task import Rules

HiddenSizes = Annotated[tuple[Annotated[int, Field(ge=1, le=4096)], ...], Field(min_length=1, max_length=8)]
Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
Coefficient = Annotated[float, Field(ge=0, le=1000)]
EmaDecay = Annotated[float, Field(ge=0, le=0.99)]
ClassName = Annotated[str, Field(pattern=r"^\w+(\.\w+)*:\w+$")]
BatchSize = Annotated[int, Field(ge=2, le=65_536)]

LEGACY_DEFAULTS: dict[int, dict[str, dict[str, Any]]] = {
    2: {
        "td3": {"shaping": False, "averaging": 0},
        "model": {"mean_error_weight": 0, "averaging": 0},
        "imagination": {"after_steps": 0},
        "look_ahead": {"elite": 1, "outcomes": "components"},
    },
    3: {"model": {"by_finger": False}, "imagination": {"steps_at_once": 1}, "look_ahead": {"trust": 1}},
    4: {"model": {"tells_mirror": False}, "look_ahead": {"curiosity": 0}},
}
"""Per format version, the settings that it added, with the values that reproduce the behavior of older files."""


class ExplorationSettings(Config):
    """Warm-up and exploration noise."""

    warmup_steps: int = Field(40, ge=2)
    """Real steps with uniformly random actions before training starts."""
    warmup_episodes: int = Field(0, ge=0)
    """Minimum number of episodes before training starts, in addition to `warmup_steps`."""
    noise: Fraction = 0.1
    """Standard deviation of the Gaussian exploration noise after the warm-up. Actions are in [-1, 1]."""


class ReplaySettings(Config):
    """The replay buffer and its data augmentation."""

    capacity: int = Field(1_000_000, ge=100, le=100_000_000)
    """Replay buffer capacity in real transitions. The dataset retains all transitions regardless."""
    new_goal_share: Fraction = 0.3
    """Goal relabeling: fraction of sampled transitions that get a nearby goal, if the reward function is known."""
    mirror: bool = True
    """Mirror augmentation: also train on each transition's reflection, if the rig file declares that symmetry."""


class TD3Settings(Config):
    """The TD3 actor-critic."""

    updates_per_step: int = Field(20, ge=1, le=1000)
    """Critic updates per real step (update-to-data ratio)."""
    hidden: HiddenSizes = (128, 128)
    """Hidden layer sizes of the actor and the critics."""
    actor_norm: Norm = "layer"
    """Normalization in the actor's hidden layers."""
    critic_norm: Literal["none", "layer"] = "layer"
    """Normalization in the critics' hidden layers."""
    batch_size: BatchSize = 128
    """Transitions per update."""
    actor_learning_rate: PositiveFraction = 1e-3
    """Adam learning rate of the actor."""
    critic_learning_rate: PositiveFraction = 1e-3
    """Adam learning rate of the critics."""
    discount: float | None = Field(None, ge=0, lt=1)
    """Discount factor. Null means 1 - 2 / T for episode length T, clipped to [0.8, 0.99]."""
    return_steps: int = Field(1, ge=1, le=20)
    """n-step returns: the number of consecutive rewards in a TD target, where the replay buffer holds that many."""
    reward_scale: float | None = Field(None, gt=0)
    """Reward multiplier. Null means 0.01 on a rig, and otherwise 1 / the largest absolute warm-up reward."""
    tau: PositiveFraction = 0.03
    """Polyak coefficient of the target networks, applied at each actor update."""
    policy_delay: int = Field(2, ge=1, le=8)
    """Critic updates per actor update."""
    target_noise: Fraction = 0.1
    """Standard deviation of the target policy smoothing noise."""
    target_noise_clip: Fraction = 0.5
    """Absolute limit of the target policy smoothing noise."""
    shaping: bool = True
    """Potential-based reward shaping by the return of staying still, if the reward is known. `--init` inherits it."""
    averaging: EmaDecay = 0.8
    """Decay per real step of the exponential moving average (EMA) of the weights, which the policy acts with."""
    saturation_penalty: Coefficient = 0.001
    """Weight of the L2 penalty on the actor's output before tanh, which prevents vanishing gradients."""
    imitation: Coefficient = 0.0
    """Behavior cloning weight, relative to the mean absolute Q-value (as in TD3+BC)."""


class ModelSettings(Config):
    """The world model (learned dynamics)."""

    updates_per_step: int = Field(16, ge=0, le=1000)
    """World model updates per real step. 0 disables the world model."""
    members: int = Field(5, ge=1, le=64)
    """Ensemble size."""
    components: int = Field(3, ge=1, le=32)
    """Gaussian components in each member's mixture."""
    mixture: Literal["joint", "per_dimension"] = "joint"
    """One mixture over the whole next state, or an independent mixture per dimension."""
    predicts: Literal["difference", "absolute"] = "difference"
    """Prediction target: the residual from unobstructed finger motion, or the absolute next state."""
    by_finger: bool | None = None
    """Share the hidden layers between two fingers, applied to each separately. Null follows the rig's `mirror`."""
    tells_mirror: bool = True
    """Add an input that flags mirrored transitions, so that the model can learn violations of the symmetry."""
    hidden: HiddenSizes = (64, 64, 64)
    """Hidden layer sizes."""
    batch_size: BatchSize = 128
    """Transitions per update and ensemble member."""
    learning_rate: PositiveFraction = 3e-3
    """AdamW learning rate."""
    weight_decay: Coefficient = 0.2
    """AdamW weight decay."""
    mean_error_weight: Coefficient = 2.0
    """Weight of the L1 loss on the mixture mean. Likelihood alone fits difficult transitions as noise."""
    averaging: EmaDecay = 0.9
    """Decay per real step of the exponential moving average (EMA) of the weights, which the model predicts with."""
    widening: float = Field(1.0, gt=0, le=100)
    """Scale on the predictive standard deviation. `fit-model` calibrates it, unless `--updates` is set."""
    hold_out_every: int = Field(10, ge=2)
    """Every n-th episode is held out from model training and used to measure accuracy."""
    custom: ClassName | None = None
    """module:Class of a custom world model that replaces the ensemble."""

    def resolve_for(self, problem: ProblemSpec) -> Self:
        """Resolve `by_finger` for `problem`, so that the trained model keeps its architecture on another rig."""
        return self.model_copy(update={"by_finger": problem.has_mirror_symmetry}) if self.by_finger is None else self


class RolloutSettings(Config):
    """Model rollouts that generate synthetic transitions for TD3 (Dyna)."""

    share: Fraction = 0.4
    """Fraction of each TD3 batch that is synthetic (model-generated)."""
    after_steps: int = Field(350, ge=0)
    """Real steps before model rollouts start."""
    real_first: Fraction = 0.0
    """Fraction of the run, after the warm-up, during which TD3 trains without synthetic transitions."""
    rollouts_per_step: int = Field(100, ge=1, le=100_000)
    """Model rollouts per real step. Each starts from a state in the replay buffer."""
    steps_at_once: int = Field(5, ge=1, le=100)
    """Rollout interval: the rollouts of this many real steps are generated in one batch, which is faster."""
    length: int = Field(3, ge=1, le=1000)
    """Rollout horizon in steps."""
    noise: Fraction = 0.5
    """Standard deviation of the Gaussian action noise in rollouts."""
    capacity: int = Field(20_000, ge=100, le=10_000_000)
    """Capacity of the replay buffer of synthetic transitions."""
    average_members: bool = False
    """Average one sample from each ensemble member, as the paper does, instead of sampling one member."""
    disagreement_penalty: Coefficient = 0.0
    """Penalty on rollout and MPC rewards, in scaled reward per unit of ensemble disagreement."""


class MPCSettings(Config):
    """Sampling-based model-predictive control (MPC) around the actor's action."""

    candidates: int = Field(32, ge=0, le=10_000)
    """Candidate actions per MPC iteration. 0 disables MPC, so that the actor acts alone."""
    rounds: int = Field(2, ge=1, le=10)
    """MPC iterations per action. Each samples more narrowly around the previous elite mean."""
    depth: int = Field(1, ge=1, le=20)
    """MPC horizon in steps, after which the critics give the terminal value. The actor selects later actions."""
    curiosity: Coefficient = 0.5
    """Exploration bonus during collection: weight of ensemble disagreement relative to the predicted return."""
    elite: int = Field(4, ge=1, le=10_000)
    """Number of highest-scoring candidates that each iteration averages."""
    outcomes: Literal["members", "components"] = "components"
    """Score a candidate on each member's mean, or on every mixture component (three times slower)."""
    spread: PositiveFraction = 0.5
    """Standard deviation of the first iteration's candidates around the actor's action."""
    trust: Fraction | None = 0.3
    """Search scale: factor on `spread` outside collection.

    Null is 1, 0.3 or 0 for known, partial or learned rewards.
    """


class SimulationTrainingSettings(Config):
    """Sim-to-real training: system identification of the twin, then training in it with domain randomization."""

    rounds: int = Field(0, ge=0, le=100)
    """Rounds of system identification and simulation training, from the end of the warm-up to the end of the run."""
    turns: int = Field(1500, ge=1, le=1_000_000)
    """Training iterations per round, each with as many updates as one real step."""
    steps_per_turn: int = Field(10, ge=1, le=1000)
    """Simulated transitions per training iteration."""
    capacity: int = Field(25_000, ge=1000, le=10_000_000)
    """Capacity of the replay buffer of simulated transitions."""
    share: Fraction = 0.9
    """Fraction of each batch that is simulated. It decreases to 0 if the twin predicts the rig poorly."""
    twins: int = Field(32, ge=1, le=1024)
    """Domain randomization: number of twins sampled from each posterior."""
    doubt: Coefficient = 2.0
    """Domain randomization: scale on the posterior standard deviation of the twins' parameters."""
    prefetch: bool = False
    """Simulate the next batch of episodes in a second thread during training, with slightly older weights."""
    reuse_fit: bool = True
    """Start from the rig's latest identified twin, and count its robot time. False makes seeds independent."""


class EvaluationSettings(Config):
    """Periodic and final evaluation."""

    test_episodes: int | None = Field(None, ge=0, le=100_000)
    """Episodes in the final evaluation. Null means 100 in simulation and 20 on hardware."""
    progress_episodes: int = Field(20, ge=0, le=100_000)
    """Episodes in the periodic evaluation after each round, in simulation only."""
    rounds: int = Field(5, ge=1, le=1000)
    """Number of rounds in a run. Each ends with a checkpoint and logged metrics."""
    rounds_end_at: tuple[Annotated[int, Field(ge=1)], ...] = Field((), max_length=1000)
    """Explicit round boundaries, in the budget's steps or episodes. Overrides `rounds`."""


class Settings(Config):
    """All hyperparameters of a run."""

    view: Literal["joints", "markers"] = "joints"
    """State representation of the gripper: normalized joint angles, or the paper's raw marker positions."""
    learner: ClassName | None = None
    """module:Class of a custom learner that replaces TD3, the world model and MPC."""
    task: Rules = Rules()
    exploration: ExplorationSettings = ExplorationSettings()
    replay: ReplaySettings = ReplaySettings()
    td3: TD3Settings = TD3Settings()
    model: ModelSettings = ModelSettings()
    imagination: RolloutSettings = RolloutSettings()
    look_ahead: MPCSettings = MPCSettings()
    practice: SimulationTrainingSettings = SimulationTrainingSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    compute: ComputeSettings = ComputeSettings()

    @property
    def classes(self) -> list[str]:
        """The import strings of the custom learner and world model, if any."""
        return [name for name in (self.learner, self.model.custom) if name]

    @model_validator(mode="after")
    def _check_dependencies(self) -> Self:
        if not self.model.updates_per_step and (self.imagination.share or self.look_ahead.candidates):
            raise ValueError(
                f"imagination.share ({self.imagination.share}) and look_ahead.candidates "
                f"({self.look_ahead.candidates}) need model.updates_per_step above 0. Raise it, or set both to 0"
            )
        if self.learner and self.practice.rounds:
            raise ValueError(
                f"practice.rounds ({self.practice.rounds}) requires the built-in learner. Set it to 0, or unset learner"
            )
        if self.model.custom and (self.learner or not self.model.updates_per_step):
            raise ValueError(
                f"model.custom ({self.model.custom}) requires the built-in learner and model.updates_per_step above 0"
            )
        return self


def migrate_settings(stored: Any, format_version: int) -> Any:
    """Add the settings that `format_version` lacks to `stored`. Corrupt input is left for validation to report."""
    for version, defaults in LEGACY_DEFAULTS.items():
        if format_version < version and isinstance(stored, dict):
            sections = (name for name in defaults if isinstance(stored.get(name), dict))
            stored = stored | {name: defaults[name] | stored[name] for name in sections}
    return stored
