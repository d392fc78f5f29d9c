"""The statistics, tables and HTML page of a report."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support.browser import open_browser_page

from griplab.components.evaluation.statistics import (
    compute_difference_interval,
    compute_mean_interval,
    compute_probability_of_improvement,
)
from griplab.components.report.page import build_charts, write_report
from griplab.components.report.results import EvaluationPoint, ExcludedRun, RunResult, SeedGroup
from griplab.components.report.statistics import (
    compute_fraction_higher,
    compute_fraction_sooner,
    compute_score_interval,
    rank_learners,
)

INJECTION_LABEL = "=<img src=x onerror=alert(1)> $\\frac{$"
SCORE_LISTS = st.lists(st.integers(0, 100), min_size=2, max_size=8)


def make_result(preset, seed, *scores, label=None, episodes=100):
    points = [EvaluationPoint(500 * number, 10.0 * number, score, episodes) for number, score in enumerate(scores, 1)]
    errors = {"valve_deg": (2.0 + seed, 8.0)} if preset == "paper-mbrl" else {}
    return RunResult("valve", preset, label or preset, seed, True, points, np.arange(30.0), errors)


def make_group(label, *final_scores, episodes=100):
    return SeedGroup([make_result(label, seed, score, episodes=episodes) for seed, score in enumerate(final_scores)])


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    results = [
        *(make_result("dyna", seed, *row) for seed, row in enumerate([(80, 95, 99), (50, 85, 100), (85, 97, 98)])),
        *(make_result("paper-mbrl", seed, *row) for seed, row in enumerate([(0, 0, 0), (0, 1, 81), (0, 0, 3)])),
        replace(
            make_result("td3", 0, -900, -200, label=INJECTION_LABEL, episodes=10), task="gym:a/b", has_success=False
        ),
    ]
    excluded_runs = [ExcludedRun("valve", "td3, huge", 4, "It ran out of memory.")]
    directory = tmp_path_factory.mktemp("report")
    write_report(directory, INJECTION_LABEL, results, excluded_runs)
    return directory


def read_table(report_directory, name):
    with (report_directory / f"{name}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.filterwarnings("ignore:Precision loss")
@given(SCORE_LISTS, SCORE_LISTS)
def test_statistics_match_scipy(scores, baseline_scores):
    u_statistic = stats.mannwhitneyu(scores, baseline_scores, method="asymptotic").statistic
    assert compute_probability_of_improvement(scores, baseline_scores) == pytest.approx(
        u_statistic / len(scores) / len(baseline_scores)
    )
    if len(set(scores)) > 1:
        assert compute_mean_interval(scores) == pytest.approx(tuple(stats.ttest_1samp(scores, 0).confidence_interval()))
        welch = stats.ttest_ind(scores, baseline_scores, equal_var=False).confidence_interval()
        assert compute_difference_interval(scores, baseline_scores) == pytest.approx(tuple(welch))


def test_score_table_has_published_values_and_clipped_intervals(report_directory):
    dyna, paper, gym_row = read_table(report_directory, "scores")
    assert [dyna[key] for key in ("mean", "low", "high", "by seed")] == ["99.0", "96.5", "100.0", "99, 100, 98"]
    assert [row["published score"] for row in (dyna, paper)] == ["", "0"]
    assert (gym_row["learner"], gym_row["mean"], gym_row["low"]) == (f"'{INJECTION_LABEL}", "-200.0", "")
    assert [row["episodes a seed"] for row in (dyna, gym_row)] == ["100", "10"]


def test_few_or_identical_seeds_give_no_degenerate_estimate():
    assert compute_score_interval(make_group("a", 0, 0).final_scores, has_success=True) is None
    assert compute_score_interval(make_group("a", -5, -5, -5).final_scores, has_success=False) is None
    binomial_interval = stats.binomtest(0, 30).proportion_ci()
    assert compute_score_interval(make_group("a", 0, 0, 0, episodes=10).final_scores, True) == pytest.approx(
        (0, 100 * binomial_interval.high)
    )
    assert compute_fraction_higher(make_group("a", 90), make_group("b", 10)) is None
    assert compute_fraction_higher(make_group("a", 0, 0, 0), make_group("b", 0, 0, 0)) is None


def test_fraction_sooner_ignores_censored_pairs():
    never, late = make_group("a", 1, 2, 3), SeedGroup([make_result("b", seed, 0, 90) for seed in range(3)])
    assert compute_fraction_sooner(never, make_group("b", 5, 6, 7), 80) is None
    assert compute_fraction_sooner(late, never, 80) is None  # `never` ended after 10 minutes, and `late` took 20.
    assert compute_fraction_sooner(late, make_group("c", 85, 1, 1), 80) == 0


@pytest.mark.parametrize(
    ("groups", "headline", "detail"),
    [
        ([make_group("b", 40, 45, 50), make_group("a", 99, 100, 98)], "a won", "so the lead is significant"),
        (
            [make_group("a", 99, 100, 98), make_group("b", 50, 51, 52), make_group("c", 0, 81, 3)],
            "No clear winner: a",
            "c: 28.0 % success",
        ),
        (
            [make_group("a", 50, 50, 50, episodes=2), make_group("b", 0, 0, 0, episodes=2)],
            "No clear winner: a",
            "so the lead is not significant",
        ),
        (
            [make_group("a", 100, 100, 100), make_group("b", 100, 100, 100)],
            "No clear winner: a and b are tied",
            "100.0 %",
        ),
        (
            [make_group("a", 85, episodes=20), make_group("b", 25, episodes=20)],
            "No clear winner",
            "17/20 against 5/20 is significant",
        ),
        (
            [make_group("a", 85, episodes=20), make_group("b", 70, episodes=20)],
            "No clear winner",
            "14/20 is not significant",
        ),
        ([make_group("a", 0, 0, 0), make_group("b", 0, 0, 0)], "No winner", "No evaluation episode"),
    ],
)
def test_winner_requires_significant_lead_over_all_others(groups, headline, detail):
    ranking = rank_learners(groups)
    assert ranking.headline.startswith(headline) and detail in " ".join(ranking.details)
    assert ranking.winner == ("a" if headline == "a won" else None)


def test_legend_labels_are_not_truncated():
    labels = [f"dyna, {'a long variant ' * 5}td3.batch_size={size}" for size in (128, 256)]
    figure = build_charts({"valve": [make_group(label, 50) for label in labels]})[0].plot()
    assert [text.get_text().replace("\n", " ") for text in figure.subfigs[0].legends[0].get_texts()] == labels


def test_seed_that_never_reaches_threshold_ranks_last(report_directory):
    threshold_rows = {(row["learner"], row["score"]): row for row in read_table(report_directory, "steps-to-reach")}
    keys = ("seeds that reached it", "median steps", "fewest", "most")
    assert [threshold_rows["dyna", "95"][key] for key in keys] == ["3 of 3", "1000", "1000", "1500"]
    assert [threshold_rows["paper-mbrl", "80"][key] for key in keys] == ["1 of 3", "> 1500", "1500", "> 1500"]
    (comparison,) = read_table(report_directory, "comparisons")
    assert [comparison[key] for key in ("learner", "higher final score", "sooner to 80")] == ["dyna", "1.0", "1.0"]


def test_model_error_table_has_published_values_and_persistence_baseline(report_directory):
    errors = {row["quantity"]: list(row.values())[1:] for row in read_table(report_directory, "model-errors-valve")}
    assert errors["valve deg"] == ["3.41", "3.0", "8.0"] and errors["finger 2 tip y mm"] == ["3.98", "", ""]


def test_page_renders_figures_links_files_and_escapes_names(report_directory):
    with open_browser_page() as page:
        page.goto((report_directory / "report.html").as_uri())
        assert page.inner_text("h1") == INJECTION_LABEL and INJECTION_LABEL in page.inner_text("#scores")
        assert page.eval_on_selector_all("img", "all => all.map(image => image.naturalWidth > 500)") == [True] * 4
        assert page.inner_text("h2 >> nth=0") == "No clear winner: dyna is ahead"
        assert "td3, huge\t4\tIt ran out of memory." in page.inner_text("#left-out")
        page.set_viewport_size({"width": 360, "height": 740})
        page.emulate_media(color_scheme="dark")
        upper_bound_box = page.locator("#scores tbody tr").nth(1).locator("td").nth(3).bounding_box()
        assert (
            upper_bound_box["x"] + upper_bound_box["width"]
            < 360
            == page.evaluate("document.documentElement.scrollWidth")
        )
        assert page.evaluate("getComputedStyle(document.documentElement).backgroundColor") == "rgb(21, 23, 27)"
        links = page.eval_on_selector_all("a", "all => all.map(link => link.getAttribute('href'))")
    assert {*links, "report.html"} == {path.name for path in report_directory.iterdir()}
    assert (report_directory / "score-by-robot-time.pdf").read_bytes().startswith(b"%PDF")
