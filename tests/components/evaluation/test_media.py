"""Video encoding and captions."""

import numpy as np
import pytest
from PIL import Image, ImageSequence
from support import build_problem

from griplab.components.collect import EpisodeRecording, make_random_actor, run_episode
from griplab.components.evaluation import media
from griplab.components.tasks.catalog import open_environment


def test_gif_preserves_colors_absent_from_first_frame(tmp_path):
    frames = np.zeros((4, 32, 32, 3), np.uint8)
    frames[1, :16], frames[2, :16], frames[2, 16:], frames[3] = (200, 30, 30), (30, 150, 90), (20, 40, 220), 255
    media.write_video(tmp_path / "video.gif", iter(frames))
    with Image.open(tmp_path / "video.gif") as gif:
        decoded_frames = [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    np.testing.assert_array_equal(decoded_frames, frames)


@pytest.mark.parametrize(("simulated", "expected"), [(True, "simulated"), (False, "measured")])
def test_caption_is_measured_only_for_physical_rig(monkeypatch, simulated, expected):
    environment = open_environment(build_problem("valve"))
    recording, rng = EpisodeRecording([]), np.random.default_rng(0)
    start = environment.reset(rng, reseed=True)
    run_episode(environment, start, make_random_actor(4, rng), [].append, max_steps=1, recording=recording)
    rig = environment.problem.rig.model_copy(update={"driver": "lab:Rig", "simulated": simulated})
    monkeypatch.setattr(media, "render_schematic", lambda problem, observation, goal, caption: caption)
    captions = media.render_schematic_frames(build_problem("valve", rig=rig), [recording])
    assert {caption.split()[0] for caption in captions} == {expected}


def test_video_of_rig_with_model_plays_in_real_time():
    problem, recording, rng = build_problem("turn"), EpisodeRecording([]), np.random.default_rng(0)
    environment, act = open_environment(problem), make_random_actor(problem.layout.action_size, rng)
    run_episode(environment, environment.reset(rng, reseed=True), act, [].append, max_steps=7, recording=recording)
    frames = list(media.render_schematic_frames(problem, [recording]))[: -media.FRAMES_AT_END]
    assert len(frames) * media.FRAME_MS == round(7000 * problem.rig.control_period_s)
    assert len({frame[40:].tobytes() for frame in frames}) == len(frames)
