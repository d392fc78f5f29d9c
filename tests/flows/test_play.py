import av
import numpy as np
import pytest
from faulty_rig import PICTURE_BGR, FaultInjector
from support import get_artifact_directory

from griplab.components.angles import wrap_deg
from griplab.flows.play import play
from griplab.flows.workspace import Workspace


def test_goals_are_played_in_sequence_and_stored(cli, lab, trained, tmp_path):
    policy, video = get_artifact_directory(trained) / "policy.safetensors", tmp_path / "two goals.mp4"
    arguments = ["--goal", 90, -45, "--video", video, "--set", "task.steps_per_episode=4", "--json"]
    result = cli("play", policy, *arguments, workspace=lab).json
    first, second = Workspace(lab).store.open(result["dataset"]).read().episodes.split()
    assert (first.goals[0], second.goals[0], result["steps"]) == (90, -45, first.steps + second.steps)
    errors = [abs(wrap_deg(episode.goals[-1, 0] - episode.observations[-1, -1])) for episode in (first, second)]
    assert [goal["error"] for goal in result["goals"]] == pytest.approx(errors, abs=1e-3)
    assert result["error"] == pytest.approx(max(errors), abs=1e-3)
    assert result["success"] == (first.success[0] and second.success[0])
    with av.open(video) as file:
        assert file.streams.video[0].frames == 5 * result["steps"] + 2 * 10


def test_aborted_episode_is_retried_and_video_uses_camera_frames(lab, trained, tmp_path):
    injector, video = FaultInjector(tmp_path), tmp_path / "video.mp4"
    injector.invalidate_steps(lambda reset, move: reset == 1)
    result = play(trained.run, [10], injector.file, video, settings={"task.tolerance": 180}, workspace=lab)
    assert (result.success, result.steps, result.spoiled_episodes) == (True, 1, 1)
    assert result.robot_time_s == pytest.approx(injector.robot_time_s)
    with av.open(video) as file:
        np.testing.assert_allclose(next(file.decode()).to_ndarray(format="bgr24")[-5, 5], PICTURE_BGR, atol=8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--goal nan", "goal"), ("--video x.avi", "must end in .mp4 or .gif"), ("--video none/x.mp4", "Cannot write")],
)
def test_invalid_option_is_rejected_before_rig_moves(cli, lab, trained, tmp_path, arguments, message):
    injector = FaultInjector(tmp_path)
    output = cli("play", trained.run, "--rig", injector.file, *arguments.split(), workspace=lab)
    assert (output.status, injector.reset_count) == (2, 0) and message in output.err


def test_existing_video_is_not_overwritten(cli, lab, trained, tmp_path):
    (video := tmp_path / "earlier.mp4").write_bytes(b"robot time")
    assert cli("play", trained.run, "--video", video, workspace=lab).status == 2
    assert video.read_bytes() == b"robot time"
