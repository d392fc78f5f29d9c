"""An in-process driver that counts as hardware, but wraps the twin and raises the faults that a test injects."""

from dataclasses import replace

import cv2
import numpy as np
from support.rigs import build_rig

from griplab.components.config import to_yaml
from griplab.components.rig.protocol import Picture, SpoiledStep
from griplab.components.rig.twin import Twin

OCCLUSION_MESSAGE = "The camera cannot see marker 6 (valve)."
INVALID_STEP_S = 3.0
COOLING_S = 100.0
PICTURE_BGR = (200, 40, 40)


class FaultInjector:
    """Writes a rig file for `FaultyDriver` to `directory`, and controls and observes that driver.

    Attributes:
        fault: Maps the reset and move numbers, both counted from 1, to the exception that the move raises, or None.
        resets: The number of resets.
        robot_time_s: The robot time that the driver has reported.
    """

    def __init__(self, directory, overrides=None):
        self.fault = lambda reset, move: None
        self.reset_count, self.robot_time_s = 0, 0.0
        self.spec = build_rig({"name": directory.name, "driver": f"{__name__}:FaultyDriver"} | (overrides or {}))
        self.file = str(directory / "rig.yaml")
        (directory / "rig.yaml").write_text(to_yaml(self.spec))
        FaultyDriver.injector = self

    def invalidate_steps(self, predicate):
        """Raise SpoiledStep from each move for which `predicate(reset, move)` is true."""
        self.fault = lambda reset, move: (
            SpoiledStep(OCCLUSION_MESSAGE, INVALID_STEP_S) if predicate(reset, move) else None
        )


class FaultyDriver:
    injector = None

    def __init__(self, spec):
        self.spec, self.twin, self.move_count, self.is_overheated = spec, Twin(spec.as_twin()), 0, False

    def reset(self, seed=None):
        self.injector.reset_count += 1
        cooling_s = COOLING_S if self.is_overheated else 0
        self.move_count, self.is_overheated = 0, False
        return self._make_reading(self.twin.reset(seed), cooling_s)

    def move(self, goals_deg, meanwhile):
        self.move_count += 1
        if error := self.injector.fault(self.injector.reset_count, self.move_count):
            self.is_overheated = True
            self.injector.robot_time_s += getattr(error, "duration_s", 0)
            raise error
        return self._make_reading(self.twin.move(goals_deg, meanwhile), 0)

    def _make_reading(self, reading, extra_s):
        self.injector.robot_time_s += reading.duration_s + extra_s
        jpeg = cv2.imencode(".jpg", np.full((241, 321, 3), PICTURE_BGR, np.uint8))[1].tobytes()
        picture = Picture(jpeg, np.array([[1.0, 0, 160], [0, -1, 200], [0, 0, 1]]))
        return replace(reading, duration_s=reading.duration_s + extra_s, picture=picture)

    def health(self):
        return {}

    def close(self):
        pass
