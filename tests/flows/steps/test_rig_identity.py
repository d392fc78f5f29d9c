"""Datasets, fits, evaluations and champions are tied to a rig's identity, not to its rig file."""

import json
import shlex
import shutil

import gymnasium
import numpy as np
import pytest
import torch
from faulty_rig import FaultInjector, FaultyDriver
from hypothesis import given
from hypothesis import strategies as st
from support import TINY_SETTINGS, build_problem, collect_random_episodes, get_artifact_directory, to_set_options
from support.rigs import build_rig

import griplab.components.tasks.env  # noqa: F401 - registers the environments
from griplab.components.config import to_yaml
from griplab.components.errors import UserError
from griplab.components.learning.saving import read
from griplab.components.rig.protocol import RigFault
from griplab.components.rig.spec import load_rig
from griplab.components.store.dataset import DatasetStore
from griplab.components.tasks.action_codec import shift_offsets
from griplab.components.tasks.catalog import describe_problem, make_origin
from griplab.components.tasks.compatibility import check_data_compatible, convert_snapshot, validate_append
from griplab.flows.collect import collect
from griplab.flows.evaluate import evaluate
from griplab.flows.offline import train_offline
from griplab.flows.presets import NO_MODEL
from griplab.flows.promote import promote
from griplab.flows.steps.fits import FitSource, load_fit, save_fit, select_prior
from griplab.flows.tracking.archive import get_dataset_inputs
from griplab.flows.tracking.client import TrackingClient
from griplab.flows.train import resume, train
from griplab.flows.workspace import Workspace

DRIVER = {"driver": "faulty_rig:FaultyDriver"}
MOVED_VALVE = {"object.centre_mm": [0, 86]}
RULES = {"task.steps_per_episode": 3}
SHORT_RUN_SETTINGS = (
    TINY_SETTINGS
    | NO_MODEL
    | RULES
    | {"evaluation.rounds": 1, "exploration.warmup_steps": 4, "evaluation.test_episodes": 1}
)
EPISODES = collect_random_episodes(build_problem("valve"), 1)
OTHER_DRIVER_SOURCE = "from faulty_rig import FaultyDriver\n\nclass Other(FaultyDriver): ...\n"


def create_dataset(directory, rig):
    problem = build_problem("valve", rig=rig)
    dataset = DatasetStore(directory).create("stored", problem.layout)
    dataset.append(EPISODES, make_origin(problem, "", "random"))
    return dataset


def write_rig(path, rig):
    path.write_text(to_yaml(rig))
    return str(path)


def write_rig_with_other_driver(injector, directory):
    (directory / "other_driver.py").write_text(OTHER_DRIVER_SOURCE)
    return write_rig(directory / "other.yaml", injector.spec.model_copy(update={"driver": "other_driver:Other"}))


def create_fitted_twin(rig, center_y_mm):
    return rig.as_twin().model_copy(update={"object": rig.object.model_copy(update={"centre_mm": (0, center_y_mm)})})


def parse_next_commands(output):
    lines = output.out[output.out.index("Next") :].splitlines()
    return {arguments[0]: arguments for line in lines if (arguments := shlex.split(line.partition("griplab")[2]))}


@pytest.fixture(scope="module")
def rig_run(lab, tmp_path_factory):
    """A short run on a driver, with its fault injector."""
    injector = FaultInjector(tmp_path_factory.mktemp("rig"))
    return injector, train("valve", "td3", injector.file, steps=6, settings=SHORT_RUN_SETTINGS, workspace=lab)


@pytest.fixture
def injector(rig_run):
    FaultyDriver.injector = injector = rig_run[0]
    injector.fault, injector.reset_count = lambda reset, move: None, 0
    return injector


@pytest.fixture
def remove_fits(lab):
    yield
    shutil.rmtree(lab / ".griplab" / "fits", ignore_errors=True)


@pytest.mark.parametrize(
    ("other", "identity"),
    [
        (build_rig({"driver": "elsewhere:Rig"}), "'paper-valve' (elsewhere:Rig)"),
        (build_rig(DRIVER | {"name": "second"}), "'second' (faulty_rig:FaultyDriver)"),
        (build_rig(DRIVER | {"simulated": True}), "'paper-valve' (simulated, faulty_rig:FaultyDriver)"),
        ("demo", "'simulated-demo-valve' (simulated, griplab.components.rig.demo:DemoRig)"),
    ],
)
def test_dataset_is_incompatible_with_another_rig(tmp_path, other, identity):
    dataset, problem = create_dataset(tmp_path, build_rig(DRIVER)), describe_problem("valve", other)
    for check, stored in ((validate_append, dataset), (check_data_compatible, dataset.read())):
        with pytest.raises(UserError) as error:
            check(stored, problem)
        assert f"its rig is 'paper-valve' (faulty_rig:FaultyDriver), not {identity}." in str(error.value)


@given(st.floats(-25, 25, allow_subnormal=False))
def test_corrected_geometry_remains_compatible_with_dataset(tmp_path_factory, correction_mm):
    dataset = create_dataset(tmp_path_factory.mktemp("data"), build_rig(DRIVER))
    corrected = build_problem("valve", rig=build_rig(DRIVER | {"object.centre_mm": [0, 75 + correction_mm]}))
    assert validate_append(dataset, corrected.spec) == corrected.spec
    np.testing.assert_array_equal(convert_snapshot(dataset.read(), corrected).episodes.actions, EPISODES.actions)


def test_offline_training_rejects_datasets_of_two_rigs(lab, rig_run):
    collect("valve", 1, "of-demo", rig="demo", settings=RULES, workspace=lab)
    collect("valve", 1, "of-twin", settings=RULES, workspace=lab)
    with pytest.raises(UserError, match="The datasets come from different rigs"):
        train_offline(["of-twin", "of-demo", rig_run[1].dataset], workspace=lab)


def test_rig_with_shifted_offsets_appends_to_dataset(lab, injector, tmp_path):
    shifted_rig = shift_offsets(injector.spec, [10.8, -3, 0, 2])
    for rig in (injector.file, write_rig(tmp_path / "fitted.yaml", shifted_rig)):
        collect("valve", 1, "remeasured", rig=rig, settings=RULES, workspace=lab)
    snapshot = Workspace(lab).store.open("remeasured").read()
    # Both files map an action to the same servo tick, so no conversion may change one.
    for rig in (injector.spec, shifted_rig):
        actions = convert_snapshot(snapshot, build_problem("valve", rig=rig)).episodes.actions
        np.testing.assert_allclose(actions, snapshot.episodes.actions, atol=1e-5)


def test_fit_is_stored_per_rig_and_not_overwritten_by_twin(tmp_path):
    workspace, rig = Workspace(tmp_path), build_rig(DRIVER)
    save_fit(workspace, rig, create_fitted_twin(rig, 86), FitSource(run="first"))
    for twin in (build_rig({}), rig.as_twin()):
        save_fit(workspace, twin, create_fitted_twin(twin, 70), FitSource(run="simulated"))
        assert select_prior(workspace, twin) == (twin, None)
    assert select_prior(workspace, rig) == (create_fitted_twin(rig, 86), FitSource(run="first"))
    assert load_fit(workspace, build_rig({"driver": "elsewhere:Rig"})) is None

    corrected, higher_torque_rig = build_rig(DRIVER | MOVED_VALVE), build_rig(DRIVER | {"motion.torque_fraction": 0.2})
    assert load_fit(workspace, corrected).source.run == "first"
    assert select_prior(workspace, corrected) == (corrected.as_twin(), None)
    assert select_prior(workspace, higher_torque_rig)[0] == create_fitted_twin(higher_torque_rig, 86)


def test_fit_of_version_0_4_0_loads_and_corrupt_fit_is_ignored(tmp_path):
    workspace, rig = Workspace(tmp_path), build_rig(DRIVER)
    path = workspace.make_state_directory("fits") / "d9f694572906622a.yaml"  # The name that 0.4.0 gives this rig's fit.
    write_rig(path, build_rig(MOVED_VALVE))
    assert select_prior(workspace, rig) == (create_fitted_twin(rig, 86), FitSource())
    path.write_bytes(b"\0\0 truncated")
    assert select_prior(workspace, rig) == (rig.as_twin(), None)


def test_next_commands_use_policy_rig_and_fit(cli, lab, injector, remove_fits):
    options = to_set_options(SHORT_RUN_SETTINGS)
    training = cli("train", "valve", "--preset", "td3", "--rig", injector.file, "--steps", 6, *options, workspace=lab)
    save_fit(Workspace(lab), injector.spec, create_fitted_twin(injector.spec, 86), FitSource(run="fitter"))
    commands = parse_next_commands(training)
    assert cli(*commands["play"], "--json").json["played_on"] == "hardware"
    evaluation = cli(*commands["evaluate"], "--episodes", 1)
    assert "on the twin fitted by fitter (simulated)" in evaluation.out
    assert cli(*parse_next_commands(evaluation)["play"], "--json").json["twin_fit_run"] == "fitter"


def test_offline_policy_is_evaluated_on_fitted_twin(lab, rig_run, injector, remove_fits):
    save_fit(Workspace(lab), injector.spec, create_fitted_twin(injector.spec, 86), FitSource(run="fitter"))
    offline = train_offline([rig_run[1].dataset], "td3", updates=2, settings=SHORT_RUN_SETTINGS, workspace=lab)
    repeated = evaluate(offline.run, 1, workspace=lab)
    assert (offline.twin_fit_run, repeated.twin_fit_run, offline.mean_return) == (
        "fitter",
        "fitter",
        repeated.mean_return,
    )
    assert load_rig(get_artifact_directory(offline) / "test_rig.yaml").object.centre_mm == (0, 86)
    assert evaluate(offline.run, 1, injector.file, workspace=lab).real_steps == 6


def test_evaluation_counts_only_steps_of_same_rig_as_real(lab, trained, rig_run, injector):
    on_rig = evaluate(trained.run, 1, injector.file, settings=RULES, workspace=lab)
    assert (on_rig.real_steps, on_rig.robot_time_s, on_rig.simulated_steps, on_rig.simulated) == (0, 0, 90, False)
    assert evaluate(rig_run[1].run, 1, injector.file, workspace=lab).real_steps == 6
    on_demo = evaluate(rig_run[1].run, 1, "demo", workspace=lab)
    assert (on_demo.real_steps, on_demo.simulated) == (None, True) and "on the simulated rig" in on_demo.score


def test_interrupted_evaluation_does_not_resume_on_another_driver(lab, rig_run, injector, tmp_path):
    injector.fault = lambda reset, move: RigFault("A servo is jammed.") if reset == 3 else None
    with pytest.raises(RigFault):
        evaluate(rig_run[1].run, 4, injector.file, seed=7, workspace=lab)
    injector.fault = lambda reset, move: None
    for rig, expected_resets in ((write_rig_with_other_driver(injector, tmp_path), 4), (injector.file, 1)):
        injector.reset_count = 0
        evaluate(rig_run[1].run, 4, rig, seed=7, workspace=lab)
        assert injector.reset_count == expected_resets


def test_rigs_with_same_name_have_separate_champions(lab, rig_run, injector, tmp_path):
    rigs = (injector.file, write_rig_with_other_driver(injector, tmp_path))
    results = [promote(rig_run[1].run, rig, episodes=1, settings=RULES, workspace=lab) for rig in rigs]
    assert [result.holder for result in results] == [None, None] and results[0].model != results[1].model
    for rig, result in zip(rigs, results, strict=True):
        with pytest.raises(UserError, match=f"already the champion of {result.model}\\."):
            promote(rig_run[1].run, rig, workspace=lab)


def test_twin_comparison_uses_fits_of_both_policies(lab, rig_run, injector, remove_fits):
    challenger = train("valve", "td3", injector.file, steps=6, seed=1, settings=SHORT_RUN_SETTINGS, workspace=lab)
    for run, center_y_mm in ((rig_run[1].run, 76), (challenger.run, 80)):
        save_fit(Workspace(lab), injector.spec, create_fitted_twin(injector.spec, center_y_mm), FitSource(run=run))
        result = promote(run, episodes=6, settings=RULES | {"task.tolerance": 180}, workspace=lab)
    assert (result.holder, result.goals, result.holder_twin_goals) == (rig_run[1].run, 6, 3)
    assert result.summary.startswith(f"{challenger.run} is not significantly better than {result.holder}.")


def test_policy_promoted_during_interrupted_resume_keeps_weights(lab, tmp_path):
    injector = FaultInjector(tmp_path)
    first = train("valve", "td3", injector.file, steps=6, settings=SHORT_RUN_SETTINGS, workspace=lab)
    injector.fault, injector.reset_count = lambda reset, move: RigFault("A servo is jammed.") if reset == 2 else None, 0
    with pytest.raises(RigFault):
        resume(first.run, steps=6, workspace=lab)
    promote(first.run, episodes=1, settings=RULES, workspace=lab)
    promoted_bytes = (get_artifact_directory(first) / "policy.safetensors").read_bytes()
    continued = resume(first.run, workspace=lab)
    assert continued.run != first.run and continued.real_steps == 12
    assert (get_artifact_directory(first) / "policy.safetensors").read_bytes() == promoted_bytes


def test_higher_torque_limit_resumes_in_new_run(lab, rig_run, injector, tmp_path):
    first, motion = rig_run[1], injector.spec.motion.model_copy(update={"torque_fraction": 0.2})
    higher_torque_rig = write_rig(tmp_path / "stronger.yaml", injector.spec.model_copy(update={"motion": motion}))
    continued = resume(first.run, higher_torque_rig, steps=5, workspace=lab)
    assert continued.run != first.run and continued.real_steps == 5
    assert Workspace(lab).store.open(first.dataset).read().episodes.steps == 6
    start = read(Workspace(lab).get_run_directory(continued.run_id) / "start.safetensors", "policy").tensors
    torch.testing.assert_close(start, read(get_artifact_directory(first) / "policy.safetensors", "policy").tensors)


def test_renamed_run_resumes_on_same_dataset(lab):
    first = train("valve", "td3", steps=6, settings=SHORT_RUN_SETTINGS, workspace=lab)
    TrackingClient(Workspace(lab)).client.update_run(first.run_id, name="Tuesday's best")
    continued = resume("Tuesday's best", steps=3, workspace=lab)
    assert (continued.dataset, continued.real_steps) == (first.dataset, 9)


def test_environment_records_by_default_on_rig_and_logs_only_its_steps(lab, injector):
    store, tracker = Workspace(lab).store, TrackingClient(Workspace(lab))
    earlier_names = set(store.list_names())
    with gymnasium.make("griplab/Valve-v0", rig=injector.file, workspace=lab) as env:
        env.reset(seed=0)
        env.step(np.zeros(4))
    (name,) = set(store.list_names()) - earlier_names
    assert store.open(name).read().episodes.steps == 1

    environments = [gymnasium.make("griplab/Valve-v0", record="shared", workspace=lab) for _ in range(2)]
    for step_count, env in enumerate(environments, 1):
        env.reset(seed=0)
        for _ in range(step_count):
            env.step(np.zeros(4))
        env.reset()
    for env in environments:
        env.close()
    runs = tracker.repository.search_runs("params.into = 'shared'")
    assert sorted(
        json.loads(dataset_input.profile)["steps"] for run in runs for dataset_input in get_dataset_inputs(run)
    ) == [1, 2]


@pytest.mark.parametrize(
    ("goal", "is_reachable"),
    [
        ([55, 90], True),
        ([-61, 100], True),
        ([0, 85], True),
        ([900, -900], False),
        ([0, -150], False),
        ([0, 200], False),
    ],
)
def test_cube_goal_must_be_reachable(goal, is_reachable):
    if is_reachable:
        assert build_problem("cube").validate_goal(goal).tolist() == goal
    else:
        with pytest.raises(UserError, match="beyond the reach of the fingers"):
            build_problem("cube").validate_goal(goal)


@pytest.mark.parametrize(("max_spoiled_steps", "expected"), [(3, 10), (25, 25)])
def test_max_aborted_episodes_is_at_least_max_invalid_steps(max_spoiled_steps, expected):
    hardware = {"port": "unused", "camera": 0, "calibration": "unused.yaml"}
    rig = build_rig({"hardware": hardware | {"safety": {"max_spoiled_steps": max_spoiled_steps}}})
    assert build_problem("valve", rig=rig).max_aborted_episodes == expected
