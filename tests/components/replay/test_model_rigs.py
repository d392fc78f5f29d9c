"""Open-loop replay and the replay page of rigs with `model:`."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from support import browser
from support.recordings import load_recorded_episodes, record_dataset

from griplab.components.counters import RunCounters
from griplab.components.errors import UserError
from griplab.components.replay import selection
from griplab.components.replay.comparison import convert_actions, replay_episodes, sample_predictions, summarize_drift
from griplab.components.replay.page import describe_drift, write_page
from griplab.components.rig.model_rendering import get_rig_renderer
from griplab.components.rig.model_spec import JointPhysics, ModelPhysics, StreamingMotion
from griplab.components.rig.model_twin import ModelTwin
from griplab.components.settings import ModelSettings
from griplab.components.simulation.structure import compute_kinematics
from griplab.components.store.dataset import DatasetStore
from griplab.components.tasks.catalog import describe_problem, make_problem
from griplab.components.tasks.task_environment import RigEnvironment
from griplab.components.world_model.ensemble import WorldModel

requires_browser = pytest.mark.skipif(not browser.CHROMIUM, reason="Chromium is not installed.")
MARKUP_NAME = "</script><b>$data é"
MIMIC_MODEL = """
<mujoco><worldbody>
  <body pos="0 0 .2" euler="10 0 0">
    <joint name="&lt;/script>&lt;b>$data é" axis="0 1 0" pos=".01 0 .02" ref="10" range="-60 60"/>
    <geom type="capsule" fromto="0 0 0 0 0 -.05" size=".01"/>
    <body pos="0 0 -.05">
      <joint name="tip" axis="1 1 0" range="-90 90"/><geom type="capsule" fromto="0 0 0 0 0 -.04" size=".01"/>
      <body><joint name="nail" type="slide" range="-.1 .1"/><geom type="box" size=".012 .012 .012"/></body>
    </body>
  </body>
  <body pos="0 0 .05"><joint name="knob" damping=".01"/><geom type="box" size=".04 .01 .01"/></body>
</worldbody>
<equality>
  <joint joint1="tip" joint2="&lt;/script>&lt;b>$data é" polycoef="0 .5 .1 0 0"/>
  <joint joint1="nail" joint2="tip" polycoef="0 .02 0 0 0"/>
</equality></mujoco>"""


class UnsettableRig:
    """A simulated rig whose state a replay cannot set, as on hardware."""

    def __init__(self, spec):
        twin = ModelTwin(spec)
        self.spec, self.reset, self.move = spec, twin.reset, twin.move


@pytest.fixture(scope="module", params=["turn", "push"])
def dataset(request, tmp_path_factory):
    return record_dataset(DatasetStore(tmp_path_factory.mktemp("store")), "d", request.param, 4, steps=12)


@pytest.fixture(scope="module")
def page():
    with browser.open_browser_page() as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: request.url.startswith("file:") or errors.append(request))
        yield page
    assert errors == []


def run_replays(episodes, rig, count=None):
    replays = []
    environment = RigEnvironment(episodes[0].problem, rig)
    replay_episodes(environment, episodes, count or len(episodes), replays.append, RunCounters())
    return replays


def assert_body_poses_match_mujoco(page, stored, step):
    script = "step => computeBodyFrames(modelView.model, player.episode.scene.poses[step])"
    frames, renderer = page.evaluate(script, step), get_rig_renderer(stored.problem.rig)
    joints_deg, _, object_pose = stored.problem.kinematics.split_observation(stored.episode.observations[step])
    data = compute_kinematics(renderer.model_renderer.scene.model, renderer.to_qpos(joints_deg, object_pose))
    np.testing.assert_allclose([frame["position"] for frame in frames], data.xpos * 1000, atol=0.5)
    np.testing.assert_allclose([frame["rotation"] for frame in frames], data.xquat, atol=0.003)


def capture_view(page):
    return cv2.imdecode(np.frombuffer(page.locator("#model").screenshot(), np.uint8), cv2.IMREAD_COLOR_RGB).astype(int)


def count_pixels(image, color):
    return (np.abs(image - color).max(axis=-1) < 30).sum()


def test_twin_starts_at_recorded_state_and_receives_recorded_goals(dataset):
    episodes = load_recorded_episodes(dataset)
    rig = episodes[0].problem.rig
    replays = run_replays(episodes, ModelTwin(rig))
    drift = summarize_drift(replays)
    assert max(drift["fingers_mm"], drift["joint_1_deg"]) < 1
    for replay in replays:  # Only the first step, because later contacts amplify the noise of a cube's initial pose.
        np.testing.assert_allclose(replay.episode.observations[1], replay.recorded.episode.observations[1], atol=3)
    assert drift["start_gap_deg"] == drift.get("start_gap_mm", 0) == 0

    weak_twin = ModelPhysics(joints={rig.joint_names[0]: JointPhysics(damping_factor=5)})
    weak_replays = run_replays(episodes, ModelTwin(rig.model_copy(update={"twin": weak_twin})))
    weak_drift = summarize_drift(weak_replays)
    assert weak_drift["joint_1_deg"] > 1 > weak_drift["joint_3_deg"]
    goal_errors_deg = [
        (replay.episode.observations - replay.recorded.episode.observations)[:, len(rig.joints)]
        for replay in weak_replays
    ]
    assert np.median(np.abs(goal_errors_deg)) < 1e-3  # The other goals are limited to max_step_deg from the joint.


def test_rig_replays_episode_with_nearest_start(dataset):
    episodes = load_recorded_episodes(dataset)
    problem = episodes[0].problem
    (replay,) = run_replays(episodes, UnsettableRig(problem.rig), count=1)
    starts = problem.get_object_pose(np.array([stored.episode.observations[0] for stored in episodes]))
    offsets = (starts - problem.get_object_pose(replay.episode.observations[0])).numpy()
    drift = summarize_drift([replay])
    if problem.rig.object.is_hinged:
        assert drift["start_gap_deg"] == pytest.approx(np.abs((offsets[:, 2] + 60) % 120 - 60).min(), abs=1e-3)
    else:
        assert drift["start_gap_mm"] == pytest.approx(np.hypot(*offsets.T[:2]).min(), abs=1e-3)
        assert "unreliable" in describe_drift(drift, 1).metrics["initial distance"]


def test_episode_beyond_range_or_speed_is_not_replayable(dataset):
    stored = load_recorded_episodes(dataset)[0]
    rig = stored.problem.rig
    narrow_joints = [
        joint.model_copy(update={"range_deg": (joint.home_deg - 1, joint.home_deg)}) for joint in rig.joints
    ]

    def is_replayable(**update):
        problem = make_problem(describe_problem(dataset.layout.task, rig.model_copy(update=update)))
        return convert_actions(problem, stored) is not None

    assert is_replayable(motion=StreamingMotion(speed_deg_s=2 * rig.motion.speed_deg_s))
    assert not is_replayable(motion=StreamingMotion(speed_deg_s=rig.motion.speed_deg_s / 2))
    assert not is_replayable(joints=tuple(narrow_joints))


def test_step_limit_of_page_depends_on_joint_count(dataset, monkeypatch):
    monkeypatch.setattr(selection, "MAX_JOINT_STEPS", 40 * dataset.layout.action_size)
    selection.check_page_size(dataset.read([0, 1, 2]))
    with pytest.raises(UserError, match="and 40 steps"):
        selection.check_page_size(dataset.read())


@requires_browser
def test_page_draws_recording_goal_predictions_and_replay(dataset, page, tmp_path):
    episodes, path = load_recorded_episodes(dataset), tmp_path / "replay.html"
    problem = episodes[0].problem
    model = WorldModel(problem, ModelSettings(), torch.Generator())
    predictions = {0: sample_predictions(model, episodes[0].episode, torch.Generator())}
    (replay,) = run_replays(episodes[:1], ModelTwin(problem.rig))
    write_page(path, dataset, episodes, predictions, {0: replay})
    assert path.stat().st_size < 150_000
    page.goto(path.as_uri())
    page.locator("#scrub").fill("7")
    assert_body_poses_match_mujoco(page, episodes[0], 7)
    expect(page.locator("#scene")).to_be_hidden()
    first_angle_deg = episodes[0].episode.observations[7, 0]
    expect(page.locator("figure", has_text="Joint angle")).to_contain_text(
        f"{problem.rig.joint_names[0]}: {round(float(first_angle_deg), 1):.3g}"
    )
    expect(page.locator("figure", has_text="Drift by servo")).to_contain_text(problem.rig.joint_names[-1])
    image, replayed_color, object_color = capture_view(page), (194, 54, 140), (240, 160, 50)
    assert min(count_pixels(image, replayed_color), count_pixels(image, object_color)) > 100

    page.keyboard.press("ArrowDown")
    image = capture_view(page)
    assert count_pixels(image, replayed_color) == 0
    page.locator("#model").hover()
    page.mouse.down()
    page.mouse.move(400, 300)
    page.mouse.up()
    assert (capture_view(page) != image).mean() > 0.05
    page.locator("#model").dblclick()
    np.testing.assert_array_equal(capture_view(page), image)
    expect(page.locator("#speed")).to_have_value("10")
    page.locator("#play").click()
    expect(page.locator("#position")).to_contain_text("Step 12 of 12")


@requires_browser
def test_page_shows_names_as_text_and_moves_mimic_joints_without_model_file(page, tmp_path):
    model_path, rig_path, path = tmp_path / "model.xml", tmp_path / "rig.yaml", tmp_path / "replay.html"
    model_path.write_text(MIMIC_MODEL, encoding="utf-8")
    rig = {
        "name": "mimic",
        "model": model_path.name,
        "joints": [{"name": MARKUP_NAME, "range_deg": [-50, 50], "home_deg": 40}],
        "object": {"joint": "knob"},
        "twin": {"joints": {MARKUP_NAME: {"zero_deg": 5}}, "base_shift_mm": [3, 0, 4]},
    }
    rig_path.write_text(json.dumps(rig), encoding="utf-8")

    def add_sensor(episode):
        return replace(episode, sensors=episode.sensors | {"tip_force": np.float32([[1, 2], [6, 3], [4, 5]])})

    dataset = record_dataset(DatasetStore(tmp_path / "store"), "d", "turn", 1, 2, add_sensor, rig=rig_path)
    model_path.unlink()
    episodes = load_recorded_episodes(dataset)
    write_page(path, dataset, episodes, {}, {})
    page.goto(path.as_uri())
    page.locator("#scrub").fill("1")
    assert page.evaluate("data.models[0].couplings.length") == 2
    assert_body_poses_match_mujoco(page, episodes[0], 1)
    expect(page.locator("figure", has_text="Joint goal")).to_contain_text(MARKUP_NAME)
    expect(page.locator("figure", has_text="Tip force").locator(".legend span")).to_have_text(["1: 6", "2: 3"])
