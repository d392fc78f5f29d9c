"""Opens rigs, and wraps a custom driver (`driver: module:Class`) in the safety checks of the built-in hardware."""

import logging
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import UserError
from ..signals import StopLatch, guard_stop, open_stop_latch
from ..user_code import describe_error, find_class
from .hardware.system import require_linux
from .model_spec import ModelRigSpec
from .model_twin import ModelTwin
from .protocol import JointReading, Reading, Rig, RigError, RigFault, SpoiledStep, do_nothing, validate_goals
from .queue import NamedLock, acquire_rig
from .readings.joints import JointValidator
from .readings.markers import MarkerValidator
from .readings.validator import ReadingValidator
from .spec import RigSpec
from .twin import Twin

logger = logging.getLogger(__name__)

DRIVER_METHODS = ("reset", "move", "health", "close")
RESET_ATTEMPTS = 5
RETRY_DELAY_S = 0.5
MAX_CONSECUTIVE_INVALID_STEPS = 10


def open_rig(spec: RigSpec) -> Rig:
    """Open the twin, custom driver or Dynamixel hardware that `spec` describes. The caller must close it.

    Raises:
        RigInUseError: Another run holds the rig, and the caller is outside `queue_as`.
        UserError: The driver cannot be imported or constructed, or the platform does not support the hardware.
    """
    if spec.is_twin:
        return ModelTwin(spec) if isinstance(spec, ModelRigSpec) else Twin(spec)
    if spec.driver:
        return DriverRig(spec)
    require_linux(f"The hardware of the rig {spec.name!r}")
    from .hardware.client import HardwareRig

    return HardwareRig(spec)


def check_driver(spec: RigSpec) -> None:
    """Raise UserError if `spec.driver` cannot be imported. The driver is not constructed."""
    if spec.driver:
        _load_driver_class(spec)


class DriverRig:
    """The `Rig` that adds locking, goal clipping, validation, retries and stop handling to the driver of `spec`."""

    def __init__(self, spec: RigSpec) -> None:
        self.spec = spec
        self._validator: ReadingValidator[Any, Any] = (
            JointValidator(spec) if isinstance(spec, ModelRigSpec) else MarkerValidator(spec)
        )
        self._counters = {"spoiled_steps": 0.0, "reset_retries": 0.0}
        self._health: dict[str, float] = {}
        self._consecutive_invalid_steps = 0
        driver_class, key, name = _load_driver_class(spec), f"{spec.driver} {spec.name}", repr(spec.name)
        with ExitStack() as stack:
            stack.enter_context(acquire_rig(key, name, lambda: NamedLock(key, name)))
            self._latch = stack.enter_context(open_stop_latch())
            with self._latch.guard():
                self._driver = _construct_driver(driver_class, spec)
                self._closer = _DriverCloser(self._driver, spec, self._latch)
                if hasattr(self._driver, "close"):
                    stack.callback(self._closer.close)
            if missing := [method for method in DRIVER_METHODS if not callable(getattr(self._driver, method, None))]:
                raise UserError(f"The driver {spec.driver!r} must have the methods {', '.join(missing)}.")
            self._finalizer = weakref.finalize(self, stack.pop_all().close)

    @property
    def release_error(self) -> str | None:
        """Why torque may still be on after `close`, or None."""
        return self._closer.error

    def reset(self, seed: int | None = None) -> Reading | JointReading:
        retry_duration_s = 0.0
        for attempt in range(RESET_ATTEMPTS):
            if attempt:
                time.sleep(RETRY_DELAY_S)
                retry_duration_s += RETRY_DELAY_S
                self._counters["reset_retries"] += 1
            try:
                reading = self._call_driver(self._take_reading, "reset", seed)
                return replace(reading, duration_s=retry_duration_s + reading.duration_s)
            except SpoiledStep as error:
                retry_duration_s, reason = retry_duration_s + error.duration_s, str(error)
        self.close()
        raise RigFault(f"{RESET_ATTEMPTS} consecutive resets failed. {reason}", retry_duration_s)

    def move(self, goals_deg: np.ndarray, meanwhile: Callable[[], None] = do_nothing) -> Reading | JointReading:
        goals_deg = self._validator.limit_goals(validate_goals(self, goals_deg))
        callback = _OneShotCallback(meanwhile)
        try:
            reading = self._call_driver(self._take_reading, "move", goals_deg, callback)
        except SpoiledStep as error:
            self._record_invalid_step(error)
            raise
        finally:
            if self._finalizer.alive:
                callback()  # Training must proceed even if the driver never calls it.
            if callback.error:
                self.close()
                raise callback.error
        self._consecutive_invalid_steps = 0
        return reading

    def health(self) -> dict[str, float]:
        if self._finalizer.alive:
            self._health = self._call_driver(self._read_health, "health")
        return self._health | self._counters

    def close(self) -> None:
        self._finalizer()

    def _take_reading(self, method: str, *arguments: object) -> Reading | JointReading:
        """Call the driver's `move` or `reset`, unless a stop was requested, and validate the result."""
        with self._latch.guard():
            start_s = time.monotonic()
            reading: Reading | JointReading = self._validator.validate(getattr(self._driver, method)(*arguments))
        self._validator.check_units(reading, time.monotonic() - start_s, is_reset=method == "reset")
        return reading

    def _read_health(self, method: str) -> dict[str, float]:
        with self._latch.preserve_handlers():  # No stop check: the cleanup after a stop request logs these values.
            return {str(name): float(value) for name, value in getattr(self._driver, method)().items()}

    def _call_driver[R](self, invoke: Callable[..., R], method: str, *arguments: object) -> R:
        """Close the driver immediately on any error but SpoiledStep, however long the caller's cleanup takes."""
        if not self._finalizer.alive:
            raise RigFault("The rig was closed, by `close` or by an earlier error. Open it again.")
        start_s = time.monotonic()
        try:
            return invoke(method, *arguments)
        except RigError as error:
            if not 0 < (error.duration_s or 0) < np.inf:
                error.duration_s = time.monotonic() - start_s
            if not isinstance(error, SpoiledStep):
                self.close()
            raise
        except (Exception, SystemExit) as error:
            self.close()
            self._latch.check()
            raise RigFault(
                f"The driver {self.spec.driver!r} failed in {method}: {describe_error(error)} "
                "The driver is closed, and the collected data is kept.",
                time.monotonic() - start_s,
            ) from error
        except BaseException:
            self.close()
            raise

    def _record_invalid_step(self, error: SpoiledStep) -> None:
        self._counters["spoiled_steps"] += 1
        self._consecutive_invalid_steps += 1
        if self._consecutive_invalid_steps > MAX_CONSECUTIVE_INVALID_STEPS:
            self.close()
            message = f"{self._consecutive_invalid_steps} consecutive steps were invalid. {error}"
            raise RigFault(message, error.duration_s)
        logger.warning("Discarded an invalid step. %s", error)


class _OneShotCallback:
    """Runs `callback` at most once, and defers its exception so that it is not attributed to the driver."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self.error: Exception | SystemExit | None = None

    def __call__(self) -> None:
        callback, self._callback = self._callback, do_nothing
        try:
            callback()
        except (Exception, SystemExit) as error:
            self.error = error


@dataclass
class _DriverCloser:
    """Closes a driver. It holds no reference to the rig, so that an unreferenced rig is still finalized."""

    driver: Any
    spec: RigSpec
    latch: StopLatch
    error: str | None = None

    def close(self) -> None:
        """Log the driver's error instead of raising it, which would mask the run's error or lose its result."""
        prefix = f"Torque may still be on: the driver {self.spec.driver!r}"
        self.error = f"{prefix} was interrupted in close."
        try:
            with self.latch.preserve_handlers():
                self.driver.close()
            self.error = None
        except (Exception, SystemExit) as error:
            self.error = f"{prefix} failed in close: {describe_error(error)}"
        finally:
            if self.error:
                logger.error("%s", self.error)


def _load_driver_class(spec: RigSpec) -> type:
    """Import `spec.driver`. No other function imports a driver."""
    if spec.driver_folder is None:
        raise UserError(
            f"The rig {spec.name!r} comes from a stored run, policy or dataset, so griplab does not import its driver "
            f"{spec.driver!r}. Pass a rig file with --rig."
        )
    with guard_stop():
        try:
            return find_class(str(spec.driver), "driver", spec.driver_folder.absolute())
        except SystemExit as error:
            raise UserError(f"Cannot import the driver {spec.driver!r}: {describe_error(error)}") from error


def _construct_driver(driver_class: type, spec: RigSpec) -> Any:
    try:
        return driver_class(spec)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"The driver {spec.driver!r} could not open its rig: {describe_error(error)}") from error
