import shlex
from pathlib import Path

import cv2
import pytest
from hidden_builds import HIDDEN_PHYSICS, apply_build_errors, write_driver_rig_file

from griplab.components.backends import DEMO_DRIVER
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.flows import fit_rig


def test_rig_fit_identifies_hidden_geometry_on_emulator(make_emulated_rig, cli, lab, tmp_path, monkeypatch):
    monkeypatch.setattr(fit_rig, "INITIAL_FIT_EVALUATIONS", 8)
    monkeypatch.setattr(fit_rig, "FINAL_FIT_EVALUATIONS", 1)
    emulated_rig = make_emulated_rig(
        truth=apply_build_errors(load_rig(get_builtin_rig_path("valve")), link_error_mm=7, **HIDDEN_PHYSICS)
    )
    output_path = tmp_path / "fitted.yaml"
    result = cli(
        "rig", "fit", emulated_rig.write_rig_file(), "--out", output_path, "--steps", 30, "--json", workspace=lab
    ).json
    fitted = load_rig(output_path)
    assert (result["real_steps"], result["held_out_steps"], emulated_rig.torque_enabled_ids) == (30, 6, [])
    assert result["after"]["joints_deg"] < 0.5 * result["before"]["joints_deg"]
    assert fitted.joints[0].link_mm == pytest.approx(69, abs=1)
    assert fitted.joints[0].offset_deg == pytest.approx(-57, abs=1)
    for joint, original in zip(fitted.joints, load_rig(emulated_rig.write_rig_file()).joints, strict=True):
        assert list(map(joint.to_ticks, joint.range_deg)) == list(map(original.to_ticks, original.range_deg))
    changed_lengths = ("link of servo 1, mm", "marker 2 along its link, mm")  # The marker is at the link's end.
    largest_changes = dict(list(result["changes"].items())[:2])
    assert largest_changes == {name: pytest.approx([62, 69], abs=1) for name in changed_lengths}
    assert fitted.hardware == load_rig(emulated_rig.write_rig_file()).hardware
    assert cv2.imread(result["picture"]).shape == (480, 640, 3)
    assert cli("rig", "check", output_path, "--no-move", "--picture", tmp_path / "check.png").status == 0
    assert (
        "never overwritten" in cli("rig", "fit", "--data", result["dataset"], "--out", output_path, workspace=lab).err
    )


def parse_rows(output):
    assert output.status == 0, output.err
    return {line[:18].strip(): line[18:] for line in output.out.splitlines()}


@pytest.fixture
def short_fits(monkeypatch):
    monkeypatch.setattr(fit_rig, "INITIAL_FIT_EVALUATIONS", 1)
    monkeypatch.setattr(fit_rig, "FINAL_FIT_EVALUATIONS", 1)


def test_seized_valve_is_reported_and_next_command_reuses_input_rig(short_fits, cli, lab, tmp_path):
    rig, output_path = write_driver_rig_file(tmp_path, "valve", "seized-2"), tmp_path / "fitted.yaml"
    rows = parse_rows(cli("rig", "fit", rig, "--out", output_path, "--steps", 20, "--workspace", lab))
    assert rows["Fit"].startswith("the object did not move") and rows["Symmetry"] == "none detected"
    assert "valve_friction_nm" in rows["Poorly identified"]
    expected = ["griplab", "rig", "fit", rig, "--out", str(tmp_path / "fitted-2.yaml"), "--workspace", str(lab)]
    assert shlex.split(rows["Next"]) == expected


def test_next_command_after_no_object_fit_runs(short_fits, cli, lab, tmp_path):
    output_path = tmp_path / "my fingers.yaml"
    rows = parse_rows(cli("rig", "fit", "demo", "--no-object", "--out", output_path, "--steps", 20, "--workspace", lab))
    assert rows["Robot time"].endswith("on the simulated rig") and "%" not in rows["Fit"]
    result = cli(*shlex.split(rows["Next"])[1:], "--steps", 20, "--json").json
    assert (result["backend"], result["after"]["object_moved"]) == ("simulated rig", True)
    assert load_rig(Path(result["rig"])).identity == ("simulated-demo-valve", DEMO_DRIVER, True)
