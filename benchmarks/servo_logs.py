"""Fit the twin's motor model to half of a real servo's logs, and test it on the rest.

    python benchmarks/servo_logs.py [DIRECTORY]

Each log records an XL330 that swings a pendulum for six seconds. The twin simulates the whole log open loop, from its
initial angle, goal positions and torque-enable signal.
"""

import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import mujoco
import numpy as np
from scipy.optimize import least_squares

from griplab.components.rig.gripper_spec import MAX_DELAY_S, MotorOverrides, TwinPhysics
from griplab.components.rig.servo_models import PERIOD_S, SERVO_MODELS, Motor
from griplab.components.rig.simulator import PlanarSimulator
from griplab.components.rig.spec import get_builtin_rig_path, load_rig

DEFAULT_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data" / "servo-logs"
# The split was fixed before any fit. Each half has every trajectory once and each position gain twice.
TRAIN_SPLIT = [(200, "lift-and-drop"), (800, "sin-sin"), (200, "sin-time-square"), (800, "up-and-down")]
TEST_SPLIT = [(800, "lift-and-drop"), (200, "sin-sin"), (800, "sin-time-square"), (200, "up-and-down")]

SERVO = SERVO_MODELS["XL330-M288"]
RIG = load_rig(get_builtin_rig_path("valve"))
NOMINAL_GAIN, NOMINAL_SUPPLY_V = 400, 5.0
"""The operating point of a `Motor`. Torque scales with the supply voltage, and stiffness with voltage and gain."""
PENDULUM_MASS_KG, PENDULUM_LENGTH_M, GRAVITY_M_S2 = 0.49, 0.1, 9.81
DYNAMICS_PARAMETERS = ("stall_torque_nm", "stiffness_nm_per_rad", "back_emf_nms_per_rad", "friction_nm", "inertia_kgm2")
ALL_PARAMETERS = (*DYNAMICS_PARAMETERS, "delay_s")
MAX_EVALUATIONS = 25


@dataclass(frozen=True)
class ServoLog:
    """A servo recording. Arrays have one element per control period of the twin."""

    gain: int
    supply_v: float
    start_deg: float
    goals_deg: np.ndarray
    torque_on: np.ndarray
    angles_deg: np.ndarray


def read_log(directory: Path, gain: int, trajectory: str) -> ServoLog:
    """Read a log, resampling the inputs at the midpoint of each control period and the angles at its end."""
    rows = np.genfromtxt(directory / f"xl330-gain{gain}-{trajectory}.csv", delimiter=",", names=True)
    end_times_s = np.arange(PERIOD_S, rows["time_s"][-1], PERIOD_S)
    midpoints_s = end_times_s - PERIOD_S / 2
    return ServoLog(
        gain=gain,
        supply_v=float(np.median(rows["supply_v"])),
        start_deg=float(np.degrees(rows["position_rad"][0])),
        goals_deg=np.degrees(np.interp(midpoints_s, rows["time_s"], rows["goal_rad"])),
        torque_on=np.interp(midpoints_s, rows["time_s"], rows["torque_on"]).round(),
        angles_deg=np.degrees(np.interp(end_times_s, rows["time_s"], rows["position_rad"])),
    )


def build_pendulum(motor: Motor, version: int) -> PlanarSimulator:
    """Return a contact-free twin of physics `version` whose first finger is a pendulum, with gravity along +x."""
    first_finger, second_finger = RIG.fingers
    joint = first_finger.joints[0]
    twin = TwinPhysics(version=version, servos={joint.id: MotorOverrides(**asdict(motor))})
    fingers = (first_finger.model_copy(update={"joints": (joint,)}), second_finger)
    simulator = PlanarSimulator(RIG.model_copy(update={"twin": twin, "fingers": fingers}))
    model = simulator.model
    model.opt.gravity[0] = GRAVITY_M_S2
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
    link = model.body(model.joint(f"servo{joint.id}").bodyid[0])
    link.mass, link.ipos, link.inertia = PENDULUM_MASS_KG, (PENDULUM_LENGTH_M, 0, 0), 1e-9
    mujoco.mj_setConst(model, mujoco.MjData(model))
    simulator.speeds_deg_s[0] = np.inf  # The logs were recorded without a speed limit.
    return simulator


def predict_angles_deg(motor: Motor, version: int, log: ServoLog) -> np.ndarray:
    """Simulate `log` open loop, and return the angle after each control period."""
    voltage_ratio = log.supply_v / NOMINAL_SUPPLY_V
    scaled_motor = replace(
        motor,
        stall_torque_nm=motor.stall_torque_nm * voltage_ratio,
        stiffness_nm_per_rad=motor.stiffness_nm_per_rad * voltage_ratio * log.gain / NOMINAL_GAIN,
    )
    simulator, torque_limit, angles_deg = build_pendulum(scaled_motor, version), None, []
    simulator.set_state(np.array([log.start_deg, *simulator.home_deg[1:]]))
    for goal_deg, torque_on in zip(log.goals_deg, log.torque_on, strict=True):
        if torque_on != torque_limit:
            torque_limit = torque_on
            simulator.set_torque_limits(torque_limit)
        simulator.goals_deg[0] = goal_deg
        simulator.advance()
        angles_deg.append(simulator.get_servos_deg()[0])
    return np.array(angles_deg)


def compute_residuals_deg(motor: Motor, version: int, logs: list[ServoLog]) -> np.ndarray:
    return np.concatenate([predict_angles_deg(motor, version, log) - log.angles_deg for log in logs])


def compute_rmse_deg(motor: Motor, version: int, logs: list[ServoLog]) -> float:
    return float(np.sqrt(np.mean(compute_residuals_deg(motor, version, logs) ** 2)))


def fit_motor(initial_motor: Motor, version: int, parameter_names: tuple[str, ...], logs: list[ServoLog]) -> Motor:
    """Fit the fields `parameter_names` of `initial_motor` to `logs`, by least squares in log space."""

    def build_motor(log_values: np.ndarray) -> Motor:
        return replace(initial_motor, **dict(zip(parameter_names, np.exp(log_values).tolist(), strict=True)))

    upper_bounds = [np.log(0.99 * MAX_DELAY_S) if name == "delay_s" else np.inf for name in parameter_names]
    solution = least_squares(
        lambda log_values: compute_residuals_deg(build_motor(log_values), version, logs),
        np.log([getattr(initial_motor, name) for name in parameter_names]),
        bounds=(-np.inf, upper_bounds),
        diff_step=0.005,  # Large enough to smooth over the discontinuities from static friction.
        ftol=1e-3,
        max_nfev=MAX_EVALUATIONS,
    )
    return build_motor(solution.x)


def main(data_directory: Path) -> None:
    train_logs = [read_log(data_directory, gain, trajectory) for gain, trajectory in TRAIN_SPLIT]
    test_logs = [read_log(data_directory, gain, trajectory) for gain, trajectory in TEST_SPLIT]
    undelayed_motor = replace(SERVO.motor, delay_s=0)
    motors = {
        "Version 1": (SERVO.ideal_motor, 1),
        "Version 1, stall torque fitted": (fit_motor(SERVO.ideal_motor, 1, ("stall_torque_nm",), train_logs), 1),
        "Version 1, 5 parameters fitted": (fit_motor(undelayed_motor, 1, DYNAMICS_PARAMETERS, train_logs), 1),
        "Version 2": (SERVO.motor, 2),
        "Version 2, 6 parameters fitted": (fit_motor(SERVO.motor, 2, ALL_PARAMETERS, train_logs), 2),
    }
    print("RMSE in degrees. Test logs:", ", ".join(f"{trajectory} {gain}" for gain, trajectory in TEST_SPLIT))
    for label, (motor, version) in motors.items():
        train_rmse, test_rmse = (compute_rmse_deg(motor, version, logs) for logs in (train_logs, test_logs))
        per_log = " ".join(f"{compute_rmse_deg(motor, version, [log]):5.1f}" for log in test_logs)
        print(f"{label:<30} train {train_rmse:5.1f}  test {test_rmse:5.1f}  per test log {per_log}")
        print("   ", ", ".join(f"{name} {getattr(motor, name):.3g}" for name in ALL_PARAMETERS))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else DEFAULT_DATA_DIRECTORY)
