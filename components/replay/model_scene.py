"""The replay page's 3D view of a rig with `model:`. Lengths are in millimeters.

The page holds each model's meshes and kinematic tree once, so a step costs only its joint angles and object pose.
"""

from collections.abc import Sequence

import numpy as np

from ..rig.model_rendering import MM_PER_M, RigRenderer, get_rig_renderer
from ..rig.model_spec import ModelRigSpec
from ..simulation.rendering import AMBIENT_LIGHT, LIGHT_DIRECTIONS, LIGHT_INTENSITIES
from ..simulation.scene import Part
from ..simulation.structure import SLIDE, get_couplings
from ..tasks.model_problem import ModelProblem
from ..tasks.rendering import compute_goal_pose, compute_goal_radius_mm
from .comparison import PredictionSamples, ReplayedEpisode
from .selection import StoredEpisode
from .serialization import Json, to_rounded_list


class ModelScenes:
    """Describes the `episodes` of rigs with a model. Rigs with the same model share the twin of the latest episode."""

    def __init__(self, episodes: Sequence[StoredEpisode]) -> None:
        rigs = [stored.problem.rig for stored in episodes if isinstance(stored.problem, ModelProblem)]
        self._rigs = {_get_model_key(rig): rig for rig in rigs}

    def describe_models(self) -> list[Json]:
        """Return the geometry, kinematics and camera of each model."""
        return [_describe_model(rig) for rig in self._rigs.values()]

    def describe_scene(
        self, recorded: StoredEpisode, predictions: PredictionSamples | None, replay: ReplayedEpisode | None
    ) -> Json:
        """Return the poses of `recorded` and `replay`, and the object's pose at the goal and in `predictions`."""
        problem, episode = recorded.problem, recorded.episode
        assert isinstance(problem, ModelProblem)
        rig, key = problem.rig, _get_model_key(problem.rig)
        pose_size = rig.object.pose_size
        object_decimals = np.array([1] if rig.object.is_hinged else [1] * 3 + [3] * 4)

        def describe_poses(observations: np.ndarray) -> list:
            joints_deg, _, object_poses = problem.kinematics.split_observation(observations)
            decimals = np.append([1] * len(rig.joints), object_decimals)
            return to_rounded_list(np.hstack([joints_deg, object_poses]), decimals)

        scene: Json = {
            "model": list(self._rigs).index(key),
            "kind": rig.object.joint or rig.object.body,
            "poses": describe_poses(episode.observations),
            "goal_radius_mm": compute_goal_radius_mm(problem),
            "replayed": describe_poses(replay.observations) if replay else None,
        }
        if (goal_pose := compute_goal_pose(problem, episode.observations[0], episode.goals[0])) is not None:
            scene["goal"] = to_rounded_list(
                get_rig_renderer(self._rigs[key]).to_object_pose(goal_pose), object_decimals
            )
        if predictions:
            scene["predicted"] = to_rounded_list(predictions.samples.swapaxes(0, 1)[..., -pose_size:], object_decimals)
        return scene


def _get_model_key(rig: ModelRigSpec) -> tuple[str, ...]:
    return rig.mjcf, *rig.joint_names


def _describe_model(rig: ModelRigSpec) -> Json:
    renderer = get_rig_renderer(rig)
    scene, camera = renderer.model_renderer.scene, renderer.model_renderer.camera
    face_lists: dict[tuple[int, ...], int] = {}  # Geoms of one primitive type or mesh have equal faces.

    def describe_part(part: Part) -> Json:
        return {
            "body": part.body_id,
            "color": part.color,
            "vertices": to_rounded_list(part.mesh.vertices.ravel() * MM_PER_M, 2),
            "face_list": face_lists.setdefault(tuple(part.mesh.faces.ravel().tolist()), len(face_lists)),
            "is_smooth": part.mesh.is_smooth,
            "is_robot": bool(scene.model.body_weldid[part.body_id]) and part.body_id not in scene.object_body_ids,
        }

    return {
        "parts": [describe_part(part) for part in scene.parts],
        "goal_parts": [describe_part(part) for part in scene.goal_parts],
        "face_lists": list(face_lists),
        **_describe_kinematics(renderer, rig.object.is_hinged),
        "is_hinged": rig.object.is_hinged,
        "period_s": rig.control_period_s,
        "camera": {
            "azimuth_deg": camera.azimuth_deg,
            "elevation_deg": camera.elevation_deg,
            "target": to_rounded_list(camera.target * MM_PER_M),
            "view_height": camera.view_height * MM_PER_M,
        },
        "light": {
            "ambient": AMBIENT_LIGHT,
            "directions": to_rounded_list(LIGHT_DIRECTIONS * LIGHT_INTENSITIES[:, None]),
        },
        "ground_height": scene.ground_height * MM_PER_M,
        "grid_spacing": renderer.model_renderer.grid_spacing * MM_PER_M,
    }


def _describe_kinematics(renderer: RigRenderer, is_hinged: bool) -> Json:
    """Return the bodies in their parents' frames, the joints in the order of a pose's columns, and the mimic joints."""
    model = renderer.model_renderer.scene.model
    measured_ids = [*renderer.joint_ids, renderer.object_joint_id] if is_hinged else renderer.joint_ids
    bodies: list[Json] = [
        {
            "parent": int(model.body_parentid[body_id]),
            "position": to_rounded_list(model.body_pos[body_id] * MM_PER_M),
            "rotation": to_rounded_list(model.body_quat[body_id], 6),
            "joints": [],
        }
        for body_id in range(model.nbody)
    ]
    for joint_id in range(model.njnt):
        joint = {
            "id": joint_id,
            "is_slide": bool(model.jnt_type[joint_id] == SLIDE),
            "anchor": to_rounded_list(model.jnt_pos[joint_id] * MM_PER_M),
            "axis": to_rounded_list(model.jnt_axis[joint_id], 6),
        }
        bodies[model.jnt_bodyid[joint_id]]["joints"].append(joint)
    if not is_hinged:
        bodies[model.jnt_bodyid[renderer.object_joint_id]]["is_free_object"] = True
    references_deg = np.degrees(model.qpos0[model.jnt_qposadr]).tolist()
    return {
        "bodies": bodies,
        "measured_joints": [{"id": joint_id, "reference_deg": references_deg[joint_id]} for joint_id in measured_ids],
        "couplings": [
            {"follower": follower, "leader": leader, "coefficients": coefficients.tolist()}
            for follower, leader, coefficients in get_couplings(model)
            if follower not in measured_ids
        ],
    }
