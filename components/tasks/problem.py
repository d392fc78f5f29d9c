"""The learning problem: a state encoder, an action codec, a reward function and optional mirror augmentation."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config import Config
from ..errors import UserError
from ..rig.gripper_spec import GripperSpec
from ..rig.spec import RigSpec, StoredRig
from ..store.episodes import Episodes, Layout
from .action_codec import ActionCodec
from .encoding import Encoding, StateEncoder, StateRepresentation
from .gripper_encoding import JointStateEncoder
from .rewards import RewardFunction, TaskRewardFunction
from .task import Rules, Task


class ProblemSpec(Config):
    """Serializable description of a `Problem`. Saved policies and world models contain one."""

    layout: Layout
    rig: StoredRig | None
    """None for a Gymnasium environment."""
    rules: Rules = Rules()
    view: StateRepresentation = "joints"
    """The state representation."""
    encoding: Encoding | None = None
    """Encoding of the initial weights. None derives it from the rig file and the rules."""
    model_encoding: Encoding | None = None
    """Encoding of the world model, if it was trained separately from the actor."""
    functions: tuple[str, ...] = ("compute_reward", "compute_terminated")
    """The reward and termination functions of a Gymnasium environment to use, if it defines them."""
    angles: tuple[int, ...] = ()
    """Indices of a Gymnasium environment's observations that are angles in [-pi, pi]."""
    repeated_actions: tuple[tuple[int, int], ...] = ()
    """(observation index, action index) of each Gymnasium observation that equals the previous action."""

    @property
    def has_mirror_symmetry(self) -> bool:
        """Whether the rig file declares `symmetry.mirror`."""
        return isinstance(self.rig, GripperSpec) and self.rig.symmetry.mirror


@dataclass(frozen=True)
class Steps:
    """A batch of transitions. `len` gives the batch size, and indexing selects the same rows of every field.

    Attributes:
        state: [batch, state_size]. For a rig, joint angles and object pose in degrees and millimeters.
        goal: [batch, goal_size], the desired goal. `goal_size` is 0 for a task without goals.
        action: [batch, action_size] in [-1, 1]. Mirrored or range-converted actions may exceed that interval.
        reward: [batch], unscaled.
        terminated: [batch], boolean. False at a time limit and before an invalid step.
        next_state: [batch, state_size].
    """

    state: Tensor
    goal: Tensor
    action: Tensor
    reward: Tensor
    terminated: Tensor
    next_state: Tensor

    def __len__(self) -> int:
        return len(self.state)

    def __getitem__(self, rows: Any) -> Steps:
        return Steps(**{name: values[rows] for name, values in vars(self).items()})

    @staticmethod
    def join(parts: list[Steps]) -> Steps:
        """Concatenate the batches in `parts`, which must not be empty, along the batch dimension."""
        return Steps(**{name: torch.cat([getattr(part, name) for part in parts]) for name in vars(parts[0])})


class MirrorAugmentation:
    """Data augmentation that reflects the transitions of a symmetric gripper about x = 0."""

    def __init__(self, task: Task, encoder: JointStateEncoder, reward_function: TaskRewardFunction) -> None:
        self._task, self._encoder, self._reward_function = task, encoder, reward_function

    def apply(self, steps: Steps) -> Steps:
        """Return the mirror image of each transition in `steps`."""
        # Joint ranges need not be symmetric, so a mirrored action may exceed [-1, 1].
        # Clipping it would make the transition inconsistent with the dynamics.
        kinematics = self._encoder.kinematics
        action = kinematics.to_actions(kinematics.mirror_joints_deg(kinematics.to_goals_deg(steps.action)))
        goal = self._task.mirror_goal(steps.goal)
        assert goal is not None
        state, next_state = self._encoder.mirror_state(steps.state), self._encoder.mirror_state(steps.next_state)
        if not self._task.judges_whole_step:
            return replace(steps, state=state, goal=goal, action=action, next_state=next_state)
        # A custom `judge_step` may favor one finger or one direction of rotation.
        reward, terminated = self._reward_function.compute_reward_and_termination(state, action, next_state, goal)
        return Steps(state, goal, action, reward, terminated, next_state)


class Problem:
    """A task as the learner sees it. Tensor arguments may have any leading batch dimensions.

    Attributes:
        spec: The description from which the problem can be rebuilt.
        steps_per_episode: The time limit.
        encoder: Converts observations to states, and states to network inputs.
        action_codec: Converts actions between the environment and the networks.
        reward_function: Computes rewards and termination, as far as they are known.
        mirror_augmentation: None unless both the rig and the task are mirror symmetric.
    """

    spec: ProblemSpec
    steps_per_episode: int
    encoder: StateEncoder
    action_codec: ActionCodec
    reward_function: RewardFunction
    mirror_augmentation: MirrorAugmentation | None = None
    has_simulation = True
    """False if only stored data is available, so that policies cannot be evaluated."""
    is_streaming = False
    """The robot does not stop between steps, so no slow work may precede an action."""
    max_aborted_episodes = 10
    """Consecutive aborted episodes that stop a run. A rig cannot count them, since each may begin with valid steps."""

    @property
    def layout(self) -> Layout:
        """The task name, the observation, goal and action sizes, and the action bounds."""
        return self.spec.layout

    @property
    def reward_scale(self) -> float:
        """The default factor on rewards for TD3's critics."""
        return self.reward_function.scale

    @property
    def knows_reward(self) -> bool:
        """Whether the reward function is known, so that `rejudged` recomputes rewards."""
        return self.reward_function.is_reward_known

    @property
    def has_mirror_augmentation(self) -> bool:
        """Whether `mirror_transitions` is available."""
        return self.mirror_augmentation is not None

    @property
    def saved_spec(self) -> ProblemSpec:
        """The spec to save with weights. Later edits to the task's class do not affect it."""
        return self.spec

    def features(self, state: Tensor, goal: Tensor, body_features: Tensor | None = None) -> Tensor:
        """Return the inputs of the actor and the critics.

        Args:
            state: [..., state_size].
            goal: [..., goal_size].
            body_features: The cached result of `encoder.compute_body_features(state)`, if available.
        """
        return self.encoder.compute_features(state, goal, body_features)

    def achieved(self, state: Tensor) -> Tensor:
        """Return the achieved goal [..., goal_size] of `state`, as used for hindsight relabeling."""
        return self.encoder.get_achieved_goal(state)

    def model_inputs(self, state: Tensor, goal: Tensor, action: Tensor) -> Tensor:
        """Return the world model's inputs [..., input_size] for taking `action` in `state` under `goal`."""
        return self.encoder.compute_model_inputs(state, goal, action)

    def expected_state(self, state: Tensor, action: Tensor) -> Tensor:
        """Return the baseline prediction of the next state: for a gripper, the result of `action` without contact."""
        return self.encoder.predict_baseline_state(state, action)

    def difference(self, state: Tensor, other: Tensor) -> Tensor:
        """Return `state - other` [..., state_size], with angles wrapped."""
        return self.encoder.compute_difference(state, other)

    def rejudged(self, steps: Steps) -> Steps:
        """Recompute the reward and termination of `steps` under their goals. Values that are unknown are kept."""
        reward, terminated = self.reward_function.compute_reward_and_termination(
            steps.state, steps.action, steps.next_state, steps.goal
        )
        return replace(
            steps,
            reward=steps.reward if reward is None else reward,
            terminated=steps.terminated if terminated is None else terminated,
        )

    def blank_steps(self) -> Steps:
        """Return a placeholder batch of one transition, from which to read tensor sizes."""
        layout = self.layout
        state = self.encoder.to_state(torch.zeros(1, layout.observation_size))
        goal, action = torch.zeros(1, layout.goal_size), torch.zeros(1, layout.action_size)
        return Steps(state, goal, action, torch.zeros(1), torch.zeros(1, dtype=torch.bool), state)

    def to_transitions(self, episodes: Episodes) -> Steps:
        """Convert `episodes` to transitions, with rewards recomputed so that stored data follows the current rules."""
        states = self.encoder.to_state(torch.as_tensor(episodes.observations))
        states, rows = self.encoder.add_sensors(states, episodes.sensors), torch.as_tensor(episodes.observation_rows)
        stored_steps = Steps(
            state=states[rows],
            goal=torch.as_tensor(episodes.goals)[rows],
            action=torch.as_tensor(episodes.actions),
            reward=torch.as_tensor(episodes.rewards),
            terminated=torch.as_tensor(episodes.step_terminated),
            next_state=states[rows + 1],
        )
        return self.rejudged(stored_steps)

    def mirror_transitions(self, steps: Steps) -> Steps:
        """Return the mirror images of `steps`. Raises ValueError if the problem has no mirror augmentation."""
        if self.mirror_augmentation is None:
            raise ValueError(f"Task {self.layout.task!r} has no mirror augmentation on this rig.")
        return self.mirror_augmentation.apply(steps)

    def adapt_action_ranges(self, target: ProblemSpec) -> Problem:
        """Return a problem with the same network encoding, whose actions span the joint ranges of `target`."""
        return self

    def calibrate(self, twin: RigSpec) -> bool:
        """Derive features and rewards from the identified `twin`, if this problem can. Return whether they changed."""
        return False

    def state_dict(self, prefix: str) -> dict[str, Tensor]:
        """Return the live tensors that `calibrate` changes. They are saved with the weights that depend on them."""
        return {}

    def get_model_problem(self) -> Problem:
        """Return the problem in the encoding of the world model's weights."""
        return self

    def validate_goal(self, goal: Any) -> np.ndarray:
        """Return a user's `goal` as datasets store it, [goal_size]. Raises UserError if the task rejects it."""
        raise UserError(f"Task {self.layout.task!r} samples its goals internally. Omit the goal.")
