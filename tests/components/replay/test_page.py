"""The replay page, rendered in Chromium."""

import re
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from support import PROJECT_ROOT
from support.recordings import load_recorded_episodes, record_dataset

from griplab.components.counters import RunCounters
from griplab.components.replay import page as page_module
from griplab.components.replay.comparison import DISPLAYED_SAMPLES, replay_episodes, sample_predictions
from griplab.components.replay.page import write_page
from griplab.components.replay.selection import load_stored_episodes
from griplab.components.rig.objects import Polygon
from griplab.components.settings import ModelSettings
from griplab.components.store.dataset import DatasetStore
from griplab.components.store.summary import summarize_snapshot
from griplab.components.tasks.catalog import describe_problem, make_problem, open_environment
from griplab.components.world_model.ensemble import WorldModel

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def store(tmp_path):
    return DatasetStore(tmp_path / "datasets")


@pytest.fixture
def open_page(browser, tmp_path):
    """Yield a function that opens a dataset's page. On teardown, assert no errors and no network requests."""
    page, path, errors = browser.new_page(offline=True), tmp_path / "replay.html", []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: request.url.startswith((path.as_uri(), "data:")) or errors.append(request))

    def open_page(dataset, predictions=None, replays=None):
        write_page(
            path,
            dataset,
            load_stored_episodes(dataset, dataset.read(range(len(dataset)))),
            predictions or {},
            replays or {},
        )
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert errors == []


def parse_attribute_numbers(locator, attribute):
    return [float(number) for number in re.findall(r"-?[\d.]+", locator.get_attribute(attribute))]


def add_frames(episode):
    """Add frames to `episode` whose width in pixels is the step index plus one."""
    frames = [cv2.imencode(".jpg", np.zeros((1, 1 + step, 3), np.uint8))[1] for step in range(episode.steps + 1)]
    return replace(episode, frames_jpeg=[frame.tobytes() for frame in frames])


def test_selection_scrubbing_and_playback_show_recorded_values(store, open_page):
    dataset = record_dataset(store, "d", "valve", 3, transform=add_frames)
    page, episode = open_page(dataset), dataset.read([1]).episodes
    page.locator("#episodes button").nth(1).click()
    expect(page.locator("#heading")).to_contain_text("Episode 1")
    page.locator("#scrub").fill("3")
    markers = episode.observations[3].reshape(-1, 3)
    assert parse_attribute_numbers(page.locator(".recorded .object"), "transform") == pytest.approx(
        markers[-1], abs=0.06
    )
    assert parse_attribute_numbers(page.locator(".finger").first, "points")[2:4] == pytest.approx(
        markers[2, :2], abs=1.5
    )
    assert parse_attribute_numbers(page.locator(".goal"), "transform")[2] == pytest.approx(
        episode.goals[0, 0], abs=0.06
    )
    expect(page.locator("#frame")).to_have_js_property("naturalWidth", 4)
    expect(page.locator("figure h3")).to_have_text(["Error, deg", "Action", "Servo load"])
    expect(page.locator("figure .legend").nth(0)).to_contain_text(f"recorded: {-episode.rewards[2]:.3g}")
    expect(page.locator("figure .legend").nth(1)).to_contain_text(f"servo 1: {round(float(episode.actions[2, 0]), 3)}")

    page.keyboard.press("ArrowLeft")
    expect(page.locator("#position")).to_contain_text("Step 2 of 5")
    page.locator("#speed").select_option("10")
    page.locator("#play").click()
    expect(page.locator("#position")).to_contain_text(f"Step 5 of 5, {episode.robot_time_s:.1f}".removesuffix(".0"))
    expect(page.locator("#play")).to_have_text("Play")
    page.locator("figure svg").first.click(position={"x": 5, "y": 20})
    expect(page.locator("#position")).to_contain_text("Step 0 of 5")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#heading")).to_contain_text("Episode 2")
    expect(page.locator("#synthetic")).to_be_hidden()


def test_predictions_and_replays_overlay_recording(store, open_page):
    dataset = record_dataset(store, "d", "cube", 2)
    episodes, replays = load_recorded_episodes(dataset), []
    model = WorldModel(episodes[0].problem, ModelSettings(), torch.Generator())
    predictions = {stored.number: sample_predictions(model, stored.episode, torch.Generator()) for stored in episodes}
    replay_episodes(open_environment(episodes[0].problem), episodes, 1, replays.append, RunCounters())
    page = open_page(dataset, predictions, {1: replays[0]})
    expect(page.locator("#heading")).to_contain_text("Episode 1")
    page.locator("#scrub").fill("2")
    expect(page.locator("#scene .predicted")).to_have_count(DISPLAYED_SAMPLES)
    rendered_pose = parse_attribute_numbers(page.locator(".predicted .object").first, "transform")
    assert rendered_pose == pytest.approx(predictions[1].samples[0, 1, -3:], abs=0.06)
    rendered_pose = parse_attribute_numbers(page.locator(".replayed .object"), "transform")
    assert rendered_pose == pytest.approx(replays[0].episode.observations[2, -3:], abs=0.06)
    expect(page.locator(".band")).to_have_count(2)
    expect(page.get_by_text("Drift from the recording")).to_be_visible()
    expect(page.locator("figure", has_text="Drift by servo")).to_contain_text("servo 4")


def test_keyboard_and_filter_update_selection(store, open_page):
    dataset = record_dataset(store, "d", "valve", 4)
    dataset.exclude([2], "slipped")
    page = open_page(dataset)
    for _ in range(3):  # Tab stops: the filter, the episode list, the Play button.
        page.keyboard.press("Tab")
    expect(page.locator("#play")).to_be_focused()
    expect(page.locator("#shortcuts")).to_contain_text("Space")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Space")
    expect(page.locator("#episodes button").nth(1)).to_be_focused()
    expect(page.locator("#position")).to_contain_text("Step 5 of 5")
    expect(page.locator("#heading")).to_contain_text("Episode 1")
    expect(page.locator("#excluded")).to_be_hidden()
    page.locator("#filter").select_option("excluded")
    expect(page.locator("#heading")).to_contain_text("Episode 2")
    expect(page.locator("#excluded")).to_have_text("Excluded from training: slipped")


MAX_OVERFLOW_MM_SCRIPT = """() => Math.max(...data.episodes.flatMap((episode) => {
  selectEpisode(episode);
  return episode.times_s.flatMap((_, step) => {
    seek(step);
    const view = getElement("scene").viewBox.baseVal, radius = episode.scene.fingers[0].width / 2;
    return [...document.querySelectorAll(".finger")].flatMap((finger) => [...finger.points]).map(({ x, y }) =>
      radius + Math.max(view.x - x, x - view.x - view.width, view.y + y, -y - view.y - view.height));
  });
}))"""


@pytest.mark.parametrize("task", ["valve", "cube"])
def test_view_box_contains_fingers_of_sample_episodes(open_page, task):
    page = open_page(DatasetStore(PROJECT_ROOT / "datasets").open(f"sample-{task}"))
    assert page.evaluate(MAX_OVERFLOW_MM_SCRIPT) <= 0


def test_polygon_object_is_rendered(store, open_page):
    rig = describe_problem("valve").rig
    corners = [(25, 0), (-12, 20), (-12, -20)]
    polygon = Polygon(
        kind="polygon", mounting="hinge", corners_mm=corners, **rig.object.model_dump(include={"marker", "centre_mm"})
    )
    rig = rig.model_copy(update={"object": polygon, "symmetry": type(rig.symmetry)()})
    page = open_page(record_dataset(store, "d", "valve", 1, steps=1, rig=rig))
    expect(page.locator(".recorded polygon")).to_have_count(3)
    assert parse_attribute_numbers(page.locator(".goal line"), "x2") == [25 + 16]
    expect(page.locator("#legend")).to_contain_text("polygon")


def test_user_text_is_escaped_and_synthetic_data_is_labeled(store, open_page):
    name, policy = "<img src=x onerror=alert(1)> é $data", "</script><!--<script>alert(1)</script>"
    page = open_page(record_dataset(store, name, "valve", 1, synthetic=True, policy=policy))
    expect(page.locator("h1")).to_have_text(name)
    expect(page.locator("dd").first).to_have_text(policy)
    expect(page.get_by_text("SYNTHETIC: world model rollouts")).to_be_visible()


def test_gymnasium_dataset_has_charts_and_no_scene(store, open_page):
    dataset = record_dataset(store, "d", "gym:Pendulum-v1", 1, steps=150)
    model = WorldModel(make_problem(describe_problem("gym:Pendulum-v1")), ModelSettings(), torch.Generator())
    page = open_page(dataset, {0: sample_predictions(model, dataset.read().episodes, torch.Generator())})
    expect(page.locator("#scene")).to_be_hidden()
    changes = [f"Change of observation {number}" for number in (1, 2, 3)]
    expect(page.locator("figure h3")).to_have_text([*changes, "Action", "Observation", "Reward"])
    assert len(parse_attribute_numbers(page.locator(".band").first, "points")) == 8 * 150


def test_frames_are_downscaled_then_dropped_to_fit_size_limit(store, open_page, monkeypatch, tmp_path):
    noise = cv2.imencode(".jpg", np.random.default_rng(0).integers(256, size=(400, 400, 3), dtype=np.uint8))[1]
    dataset = record_dataset(
        store, "d", "valve", 4, transform=lambda episode: replace(episode, frames_jpeg=[noise.tobytes()] * 6)
    )
    monkeypatch.setattr(page_module, "MAX_DATA_BYTES", 24 * len(noise))  # Exceeded only by the base64 overhead.
    page = open_page(dataset)
    assert (tmp_path / "replay.html").stat().st_size < page_module.MAX_DATA_BYTES
    expect(page.locator("#notes")).to_contain_text("half their width.")
    expect(page.locator("#frame")).to_have_js_property("naturalWidth", 200)
    monkeypatch.setattr(page_module, "MAX_DATA_BYTES", 40_000)
    page = open_page(dataset)
    expect(page.locator("#notes")).to_contain_text("omitted for later episodes")
    expect(page.locator("#frame")).to_have_js_property("naturalWidth", 100)
    page.locator("#episodes button").last.click()
    expect(page.locator("#frame")).to_be_hidden()


def test_incomplete_episodes_are_neither_successes_nor_failures(store, open_page):
    dataset = record_dataset(store, "d", "valve", 2)
    snapshot = dataset.read([0])
    short_episode, origin = record_dataset(store, "short", "valve", 1, steps=2).read().episodes, snapshot.origins[0]
    dataset.append(short_episode, origin)
    dataset.append(replace(short_episode, terminated=np.array([True]), success=np.array([True])), origin)
    page = open_page(dataset)
    expect(page.locator("#episodes b")).to_have_text(["no success", "no success", "incomplete", "success"])
    page.locator("#filter").select_option("no success")
    expect(page.locator("#episodes button:visible")).to_have_count(2)
    page.locator("#filter").select_option("incomplete")
    expect(page.locator("#heading")).to_contain_text("Episode 2: incomplete")
    expect(page.locator("#facts")).to_contain_text("after 2 of 5 steps")

    summary = summarize_snapshot(dataset.read())
    assert (summary.incomplete, summary.success_rate, summary.sources[0].success_rate) == ([2], 1 / 3, 1 / 3)
    assert summary.mean_return == pytest.approx(dataset.read([0, 1, 3]).episodes.returns.mean())
    only_incomplete = summarize_snapshot(dataset.read([2]))
    assert (only_incomplete.success_rate, only_incomplete.mean_return) == (None, None)
