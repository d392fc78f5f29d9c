"""Comparison of recorded episodes with an open-loop replay of their actions, and with world model predictions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..angles import wrap_deg
from ..collect import Actor, run_episode
from ..counters import RunCounters
from ..rig.gripper_spec import GripperSpec
from ..rig.model_twin import ModelTwin
from ..rig.protocol import do_nothing
from ..rig.twin import Twin
from ..store.episodes import Episodes
from ..tasks.action_codec import compute_offset_changes_deg, get_joint_ranges, rescale_actions, shift_ranges
from ..tasks.compatibility import parse_stored_rig, recompute_rewards
from ..tasks.model_problem import ModelProblem
from ..tasks.rig_problem import GripperProblem, RigProblem
from ..tasks.task_environment import RigEnvironment, StepResult
from ..world_model.ensemble import WorldModel
from .selection import StoredEpisode, sample_evenly

RANGE_TOLERANCE_DEG = 0.5
"""A joint target that exceeds the joint's range by at most this much is clipped instead of rejected."""
SAMPLE_COUNT = 200
DISPLAYED_SAMPLES = 10
QUANTILES = (0.05, 0.5, 0.95)
MAX_COLUMNS = 6
PREDICTION_BATCH_STEPS = 100


class _NonTerminatingEnvironment:
    """Environment wrapper that suppresses termination and truncation, so the recording sets the episode length."""

    def __init__(self, environment: RigEnvironment) -> None:
        self._environment = environment

    def step(self, action: np.ndarray, during_move: Callable[[], None] = do_nothing) -> StepResult:
        return replace(self._environment.step(action, during_move), terminated=False, truncated=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._environment, name)


@dataclass(frozen=True)
class ReplayedEpisode:
    """A `recorded` episode and the `episode` from replaying its actions, which an invalid step ends early."""

    recorded: StoredEpisode
    episode: Episodes

    @property
    def observations(self) -> np.ndarray:
        """The replay's observations, with an object angle shifted by symmetry to start nearest the recording."""
        problem, observations = self.recorded.rig_problem, self.episode.observations.copy()
        if isinstance(problem, GripperProblem) or problem.rig.object.is_hinged:
            observations[:, -1] = self._compute_object_poses()[:, -1]
        return observations

    @property
    def start_gap_deg(self) -> float:
        """The initial object angle minus the recorded one, modulo the object's rotational symmetry."""
        return _compute_start_offset_deg(self.recorded, self.episode.observations[0])

    def compute_drift(self) -> dict[str, np.ndarray]:
        """Return the absolute differences from the recording, each [steps + 1], keyed by name and unit."""
        problem, recorded_observations = self.recorded.rig_problem, self._get_recorded_observations()
        differences = self._compute_object_poses() - problem.get_object_pose(recorded_observations).numpy()
        fingers_mm, joint_drifts = (
            self._compute_joint_drift(problem) if isinstance(problem, ModelProblem) else self._compute_marker_drift()
        )
        drift = {"fingers_mm": fingers_mm}
        if not problem.rig.object.is_hinged:
            drift["object_mm"] = np.hypot(differences[:, 0], differences[:, 1])
        return drift | {"object_deg": np.abs(wrap_deg(differences[:, 2]))} | joint_drifts

    def _get_recorded_observations(self) -> np.ndarray:
        return self.recorded.episode.observations[: self.episode.steps + 1]

    def _compute_object_poses(self) -> np.ndarray:
        """Return the object's x_mm, y_mm and angle_deg [steps + 1, 3], shifted as in `observations`."""
        problem = self.recorded.rig_problem
        poses = problem.get_object_pose(self.episode.observations).numpy()
        recorded_start_deg = float(problem.get_object_pose(self.recorded.episode.observations[0])[2])
        poses[:, 2] = wrap_deg(poses[:, 2] - poses[0, 2] + recorded_start_deg + self.start_gap_deg)
        return poses

    def _compute_joint_drift(self, problem: ModelProblem) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the fingertips' mean distance, and each joint's drift by number: a name may be no valid metric key."""
        observations = torch.tensor(np.array([self.episode.observations, self._get_recorded_observations()]))
        joints_deg, _, _ = problem.kinematics.split_observation(observations)
        (distances_mm,) = problem.kinematics.compute_fingertips_mm(joints_deg).diff(dim=0).norm(dim=-1).numpy()
        (differences_deg,) = joints_deg.diff(dim=0).abs().numpy()
        joint_drifts = {f"joint_{number}_deg": column for number, column in enumerate(differences_deg.T, 1)}
        return distances_mm.mean(axis=1), joint_drifts

    def _compute_marker_drift(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the finger markers' mean distance, and each servo's drift by id if both episodes have its angle."""
        rig, row_count = self.recorded.rig_problem.rig, self.episode.steps + 1
        assert isinstance(rig, GripperSpec)
        differences = (self.episode.observations - self._get_recorded_observations()).reshape(row_count, -1, 3)
        fingers_mm = np.hypot(differences[..., 0], differences[..., 1])[:, len(rig.fingers) : -1].mean(axis=1)
        replayed_deg, recorded_deg = (
            source.sensors.get("servo_deg") for source in (self.episode, self.recorded.episode)
        )
        if replayed_deg is None or recorded_deg is None or replayed_deg.shape[1:] != recorded_deg.shape[1:]:
            return fingers_mm, {}
        servos = zip(rig.joints, np.abs(replayed_deg - recorded_deg[:row_count]).T, strict=True)
        return fingers_mm, {f"servo_{joint.id}_deg": difference_deg for joint, difference_deg in servos}


def _compute_start_offset(recorded: StoredEpisode, observation: np.ndarray) -> np.ndarray:
    """Return the object's x_mm, y_mm and angle_deg in `observation` minus the recorded initial ones."""
    pose, recorded_pose = recorded.rig_problem.get_object_pose(
        np.array([observation, recorded.episode.observations[0]])
    )
    return (pose - recorded_pose).numpy()


def _compute_start_offset_deg(recorded: StoredEpisode, observation: np.ndarray) -> float:
    """Return the object angle in `observation` minus the recorded initial angle, modulo rotational symmetry."""
    symmetry_order = recorded.rig_problem.encoding.object_turns
    return float(wrap_deg(_compute_start_offset(recorded, observation)[2] * symmetry_order) / symmetry_order)


def _compute_start_distance(recorded: StoredEpisode, observation: np.ndarray) -> float:
    """Return the object's distance from its recorded initial pose: in degrees on a hinge, otherwise in millimeters."""
    if recorded.rig_problem.rig.object.is_hinged:
        return abs(_compute_start_offset_deg(recorded, observation))
    return float(np.hypot(*_compute_start_offset(recorded, observation)[:2]))


def convert_actions(problem: RigProblem, recorded: StoredEpisode) -> np.ndarray | None:
    """Convert `recorded` actions to the same joint angles in `problem`. Return None if they exceed its ranges."""
    recorded_rig = parse_stored_rig(recorded.origin, "replayed")
    assert recorded_rig
    if isinstance(problem, ModelProblem):
        _, goals_deg, _ = problem.kinematics.split_observation(recorded.episode.observations)
        low_deg, high_deg = np.array(get_joint_ranges(problem.rig)).T
        if np.abs(goals_deg[1:] - goals_deg[1:].clip(low_deg, high_deg)).max() > RANGE_TOLERANCE_DEG:
            return None
    recorded_ranges = shift_ranges(
        recorded.rig_problem.action_codec.ranges, compute_offset_changes_deg(recorded_rig, problem.rig)
    )
    actions = rescale_actions(
        torch.tensor(recorded.episode.actions), recorded_ranges, problem.action_codec.ranges
    ).numpy()
    excess_deg = (np.abs(actions) - 1) * np.diff(problem.action_codec.ranges).ravel() / 2
    return actions.clip(-1, 1) if excess_deg.max() <= RANGE_TOLERANCE_DEG else None


def replay_episodes(
    environment: RigEnvironment,
    candidates: Sequence[StoredEpisode],
    count: int,
    on_episode: Callable[[ReplayedEpisode], None],
    counters: RunCounters,
) -> None:
    """Replay the actions of `count` distinct episodes open-loop.

    A twin starts at the recorded pose. That is impossible on hardware, so each replay uses the remaining episode whose
    initial object pose is nearest to the current one. A tethered object starts at the same pose on any rig.

    Args:
        environment: The twin or hardware environment to run on.
        candidates: The episodes to choose from. `convert_actions` must accept all of them.
        count: The number of episodes to replay.
        on_episode: Called with each replay; on hardware, also with one that a fault ended early.
        counters: Updated with steps, robot time and aborted episodes.
    """
    problem, rig, rng = environment.problem, environment.rig, np.random.default_rng(0)
    is_tethered = isinstance(problem, GripperProblem) and not problem.rig.object.is_hinged
    is_start_fixed = not (is_tethered or isinstance(rig, Twin | ModelTwin))
    remaining = (
        list(candidates) if is_start_fixed else [candidates[index] for index in sample_evenly(len(candidates), count)]
    )
    for _ in range(count):
        if isinstance(rig, Twin | ModelTwin):
            rig.reset(seed=remaining[0].number)
        if isinstance(rig, Twin) and not is_tethered:
            rig.simulator.set_state(rig.simulator.home_deg, np.array([0, 0, remaining[0].episode.observations[0, -1]]))
        start = environment.reset(rng, reseed=False)
        index = 0
        if is_start_fixed:
            index = int(np.argmin([_compute_start_distance(stored, start.observation) for stored in remaining]))
        _replay_episode(environment, start, remaining.pop(index), on_episode, counters)


def _make_replay_actor(problem: RigProblem, recorded: StoredEpisode, start: StepResult) -> Actor:
    """Return an actor that commands the joint goals of `recorded`, after a reset with the result `start`."""
    if not isinstance(problem, ModelProblem):
        actions = convert_actions(problem, recorded)
        assert actions is not None
        action_iterator = iter(actions)
        return lambda _: next(action_iterator)
    split_observation = problem.kinematics.split_observation
    indexed_goals_deg = enumerate(split_observation(recorded.episode.observations[1:])[1])

    def act(result: StepResult) -> np.ndarray:
        # Actions are relative to the environment's last reading, so the recorded ones would accumulate joint errors.
        step, goals_deg = next(indexed_goals_deg)
        joints_deg, _, _ = split_observation((result if step else start).observation)
        return ((goals_deg - joints_deg) / problem.rig.max_step_deg).clip(-1, 1)

    return act


def _replay_episode(
    environment: RigEnvironment,
    start: StepResult,
    recorded: StoredEpisode,
    on_episode: Callable[[ReplayedEpisode], None],
    counters: RunCounters,
) -> None:
    problem = environment.problem
    act = _make_replay_actor(problem, recorded, start)
    if isinstance(problem, ModelProblem) and isinstance(environment.rig, ModelTwin):
        start = replace(start, observation=recorded.episode.observations[0])
        joints_deg, goals_deg, object_pose = problem.kinematics.split_observation(start.observation)
        environment.rig.simulator.set_state(joints_deg, object_pose, goals_deg)
    run_episode(
        _NonTerminatingEnvironment(environment),
        start,
        act=act,
        on_episode=lambda episode: on_episode(
            ReplayedEpisode(recorded, _relabel_with_recorded_goal(problem, episode, recorded.episode))
        ),
        counters=counters,
        max_steps=recorded.episode.steps,
    )


def _relabel_with_recorded_goal(problem: RigProblem, episode: Episodes, recorded_episode: Episodes) -> Episodes:
    """Relabel `episode` with the recording's goal offset from its initial state, and recompute its rewards."""
    task, goal = problem.task, torch.tensor(recorded_episode.goals[0])
    if problem.rig.object.is_hinged and len(goal) == 1:  # The initial angles may differ by a symmetry rotation.
        start, recorded_start = (
            task.achieved(problem.get_object_pose(source.observations[0])) for source in (episode, recorded_episode)
        )
        goal = wrap_deg(start + task.offset(recorded_start, goal))
    return recompute_rewards(replace(episode, goals=np.tile(goal.numpy(), (episode.steps + 1, 1))), problem)


def summarize_drift(replays: Sequence[ReplayedEpisode]) -> dict[str, float]:
    """Return each drift's median over `replays` of its mean over steps, and the median initial pose differences.

    The median is robust to outliers: one missed contact makes the rest of an episode diverge.
    """
    drifts = [replay.compute_drift() for replay in replays]
    common_names = [name for name in drifts[0] if all(name in drift for drift in drifts)]
    summary = {name: float(np.median([drift[name][1:].mean() for drift in drifts])) for name in common_names}
    summary["start_gap_deg"] = float(np.median([abs(replay.start_gap_deg) for replay in replays]))
    if isinstance(replays[0].recorded.problem, ModelProblem) and "object_mm" in summary:
        summary["start_gap_mm"] = float(np.median([drift["object_mm"][0] for drift in drifts]))
    return summary


@dataclass(frozen=True)
class PredictionSamples:
    """The one-step predictive distribution of a world model for each step of an episode."""

    names: list[str]
    """The predicted quantities: the object's displacement on a rig, otherwise the first observation deltas."""
    observed: np.ndarray  # [steps, quantities]
    quantiles: np.ndarray  # [3, steps, quantities]: 5 %, median and 95 %
    samples: np.ndarray  # [DISPLAYED_SAMPLES, steps, observation_size]: sampled next observations


@torch.no_grad()
def sample_predictions(model: WorldModel, episode: Episodes, rng: torch.Generator) -> PredictionSamples:
    """Sample one-step predictions of `model` from each recorded state and action of `episode`.

    Samples come from all ensemble members and mixture components, so a multimodal prediction is not averaged.
    """
    problem = model.problem
    observations, goals, actions = map(torch.tensor, (episode.observations[:-1], episode.goals[:-1], episode.actions))
    quantiles, samples = [], []
    if isinstance(problem, RigProblem):
        translation_columns = {"object_x_mm": -3, "object_y_mm": -2}
        columns = {"object_deg": -1} if problem.rig.object.is_hinged else translation_columns
    else:
        columns = {
            f"observation_{index + 1}": index for index in range(min(problem.layout.observation_size, MAX_COLUMNS))
        }

    def compute_deltas(next_observations: torch.Tensor, observations: torch.Tensor) -> np.ndarray:
        if isinstance(problem, RigProblem):
            next_observations, observations = map(problem.get_object_pose, (next_observations, observations))
        differences = (next_observations - observations)[..., list(columns.values())].numpy()
        return wrap_deg(differences) if "object_deg" in columns else differences

    for rows in torch.arange(episode.steps).split(PREDICTION_BATCH_STEPS):
        prediction = model.predict(problem.encoder.to_state(observations[rows]), goals[rows], actions[rows])
        mixture = prediction.mixture
        members = torch.arange(SAMPLE_COUNT) % len(mixture.means)
        values = type(mixture)(*(parameter[members] for parameter in mixture)).sample(rng)
        sampled_observations = problem.encoder.to_observation(model.decode_next_state(prediction, values))
        quantiles.append(np.quantile(compute_deltas(sampled_observations, observations[rows]), QUANTILES, axis=0))
        samples.append(sampled_observations[:DISPLAYED_SAMPLES].numpy().copy())
    observed = compute_deltas(torch.tensor(episode.observations[1:]), observations)
    return PredictionSamples(
        list(columns), observed, np.concatenate(quantiles, axis=1), np.concatenate(samples, axis=1)
    )


def summarize_predictions(predictions: Sequence[PredictionSamples]) -> dict[str, float]:
    """Return the 90 % interval's coverage, and the mean absolute errors of the median and a persistence baseline."""
    observed = np.concatenate([prediction.observed for prediction in predictions])
    low, median, high = np.concatenate([prediction.quantiles for prediction in predictions], axis=1)
    summary = {"inside_90_band": float(np.mean((low <= observed) & (observed <= high)))}
    for column, name in enumerate(predictions[0].names):
        summary[f"error_{name}"] = float(np.abs(median - observed)[:, column].mean())
        summary[f"nothing_moves_{name}"] = float(np.abs(observed)[:, column].mean())
    return summary
