"""The software renderer, compared with MuJoCo's ray casting."""

import mujoco
import numpy as np
import pytest

from griplab.components.simulation.rendering import ModelRenderer
from griplab.components.simulation.scene import GOAL_COLOR, OBJECT_COLOR
from griplab.components.simulation.structure import compute_kinematics

INTERSECTING_GEOMS = """
<mujoco>
  <asset><mesh name="wedge" vertex="0 0 0  .12 0 0  0 .1 0  0 0 .15  .05 .05 .1"/></asset>
  <worldbody>
    <body pos="0 0 .2">
      <joint axis="1 2 3"/>
      <geom type="box" size=".1 .02 .04" euler="10 20 30" rgba="1 0 0 1"/>
      <geom type="capsule" size=".025 .1" euler="70 0 0" rgba="0 1 0 1"/>
      <geom type="cylinder" size=".06 .01" pos=".04 0 0" euler="0 50 0" rgba="0 0 1 1"/>
      <geom type="ellipsoid" size=".03 .05 .08" pos="-.06 0 .02" rgba="0 0 1 1"/>
      <geom type="sphere" size=".04" pos="0 .08 0" rgba="1 0 0 1"/>
      <geom type="mesh" mesh="wedge" pos="0 -.05 0" rgba="0 1 0 1"/>
    </body>
  </worldbody>
</mujoco>"""
VALVE = """
<mujoco><worldbody><body pos="0 0 .05">
  <joint/><geom type="box" size=".06 .01 .01"/><geom type="box" size=".01 .06 .01"/>
</body></worldbody></mujoco>"""
CUBE_ON_TABLE = """
<mujoco><worldbody>
  <geom type="plane" size="0 0 1"/><geom name="table" type="box" size="1 1 .05" pos="0 0 .65"/>
  <body pos="0 0 .72"><freejoint/><geom type="box" size=".02 .02 .02"/></body>
</worldbody></mujoco>"""


def find_color(image, color):
    """Return the mask of the pixels that have the hue and saturation of `color`."""
    directions = image / np.linalg.norm(image.astype(float), axis=-1, keepdims=True)
    return directions @ color / np.linalg.norm(color) > 0.995


def compute_centroid_px(mask):
    return np.argwhere(mask).mean(axis=0)[::-1]


@pytest.mark.parametrize("angle_rad", [0, 2, 4])
def test_visible_surfaces_match_ray_casting(angle_rad):
    model = mujoco.MjModel.from_xml_string(INTERSECTING_GEOMS)
    renderer = ModelRenderer(model, width_px=120, height_px=90)
    camera, data = renderer.camera, compute_kinematics(model, np.array([angle_rad]))
    expected_channels, geom_id = np.full((90, 120), -1), np.zeros(1, np.int32)
    for row, column in np.ndindex(90, 120):
        offset = np.array([column - 59.5, row - 44.5, -200]) * camera.view_height / 90
        if mujoco.mj_ray(model, data, camera.target + offset @ camera.axes, camera.axes[2], None, 1, -1, geom_id) > 0:
            expected_channels[row, column] = model.geom_rgba[geom_id[0], :3].argmax()
    image = renderer.render_frame(data.qpos)
    channels = np.where(np.ptp(image, axis=-1) > 35, image.argmax(axis=-1), -1)
    is_geom = expected_channels >= 0
    assert is_geom.sum() > 1500
    assert (channels != expected_channels).sum() < 0.05 * is_geom.sum()


def test_pointers_distinguish_symmetric_angles():
    renderer = ModelRenderer(mujoco.MjModel.from_xml_string(VALVE), 1, np.linspace(0, 6, 8)[:, None])
    first, second = (renderer.render_frame(np.array([angle_rad])).astype(int) for angle_rad in (0, np.pi))
    assert (np.abs(first - second).max(axis=-1) > 60).sum() > 500
    goal_centroids_px = [
        compute_centroid_px(find_color(renderer.render_frame(np.zeros(1), np.array([goal_rad])), GOAL_COLOR))
        for goal_rad in (1, 1 + np.pi)
    ]
    assert np.linalg.norm(np.subtract(*goal_centroids_px)) > 60


def test_camera_frames_object_and_ignores_table():
    model = mujoco.MjModel.from_xml_string(CUBE_ON_TABLE)
    samples = model.qpos0 + np.outer([0, 0.1, -0.1], np.eye(7)[0])
    renderer = ModelRenderer(model, 1, samples)
    assert renderer.scene.ground_height == pytest.approx(0.7)
    for qpos in samples:
        mask = find_color(renderer.render_frame(qpos), OBJECT_COLOR)
        assert mask.sum() == mask[1:-1, 1:-1].sum() > 3000
        expected_px = renderer.camera.project_points(qpos[:3], 480, 360)[:2]
        assert compute_centroid_px(mask) == pytest.approx(expected_px, abs=1)


def test_object_and_goal_outside_image_are_clipped():
    model = mujoco.MjModel.from_xml_string(CUBE_ON_TABLE)
    distant_qpos = model.qpos0 + 1e6 * np.eye(7)[0]
    assert not find_color(ModelRenderer(model, 1).render_frame(distant_qpos, distant_qpos, 0.02), OBJECT_COLOR).any()
