"""The metric series of a run across resumed attempts, and conversion of keys and values to ones that MLflow accepts."""

import hashlib
import logging
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric
from mlflow.entities import Run as RunRecord

MAX_KEY_LENGTH = 250
MAX_PARAM_LENGTH = 6000
MAX_TAG_LENGTH = 8000
INVALID_CHARACTER = re.compile(r"[^/\w.\- ]" if sys.platform == "win32" else r"[^/\w.\- :]")

logger = logging.getLogger("griplab")


class KeyMapper:
    """Maps names to valid MLflow keys. A name always maps to the same key, and distinct names get distinct keys."""

    def __init__(self) -> None:
        self._keys: dict[str, str] = {}
        self._used_keys: set[str] = set()

    def map_names(self, names: Iterable[str]) -> dict[str, str]:
        """Return the key of each name. Valid names are assigned first, so that they keep their spelling."""
        names = list(names)
        new_keys = {name: sanitize_key(name) for name in names if name not in self._keys}
        for name, key in sorted(new_keys.items(), key=lambda item: item[0] != item[1]):
            if key in self._used_keys:
                suffix = "-" + hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:6]
                key = key[: MAX_KEY_LENGTH - len(suffix)] + suffix
            self._keys[name] = key
            self._used_keys.add(key)
        return {name: self._keys[name] for name in names}


def sanitize_key(name: str) -> str:
    """Convert `name` to a valid MLflow key: a normalized relative POSIX path of a restricted character set."""
    segments = INVALID_CHARACTER.sub("_", name).split("/")
    key = "/".join("_" if segment in ("", ".", "..") else segment for segment in segments)
    if len(key) > MAX_KEY_LENGTH:
        key = key[: MAX_KEY_LENGTH - 1] + "_"
    return re.sub(r"^\.\.", "__", key)


def sanitize_params(params: Mapping[str, Any]) -> dict[str, str]:
    """Return `params` with valid keys, and values as strings of at most MAX_PARAM_LENGTH characters."""
    return _sanitize_items(params, MAX_PARAM_LENGTH)


def sanitize_tags(tags: Mapping[str, Any]) -> dict[str, str]:
    """Return `tags` with valid keys, and values as strings of at most MAX_TAG_LENGTH characters."""
    return _sanitize_items(tags, MAX_TAG_LENGTH)


def _sanitize_items(items: Mapping[str, Any], max_value_length: int) -> dict[str, str]:
    keys = KeyMapper().map_names(map(str, items))
    return {keys[str(name)]: _escape_text(str(value))[:max_value_length] for name, value in items.items()}


def _escape_text(text: str) -> str:
    """UTF-8 cannot encode a lone surrogate, and PostgreSQL rejects NUL."""
    return text.encode(errors="backslashreplace").decode().replace("\0", r"\x00")


def read_metric_history(client: MlflowClient, run_id: str, key: str) -> dict[int, Metric]:
    """Return points by ascending step. Of several points at one step, the most recent supersedes the others."""
    points = sorted(client.get_metric_history(run_id, key), key=lambda point: (point.step, point.timestamp))
    return {point.step: point for point in points}


class MetricSeries:
    """Decides which points go to MLflow, which cannot delete a point and reports the one with the highest step."""

    def __init__(self, client: MlflowClient, record: RunRecord) -> None:
        stored_points = {key: read_metric_history(client, record.info.run_id, key) for key in record.data.metrics}
        self._sent_points: dict[str, dict[int, Metric]] = defaultdict(dict, stored_points)
        self._resume_steps = {key: max(points) for key, points in stored_points.items() if points}
        self._values: dict[str, dict[int, float]] = defaultdict(dict)
        for key, points in stored_points.items():
            self._values[key] = {step: point.value for step, point in points.items()}
        self._latest_values = {key: self._values[key][step] for key, step in self._resume_steps.items()}
        self._key_mapper = KeyMapper()
        self._non_numeric_keys: set[str] = set()

    def add_values(self, values: Mapping[str, Any], step: int) -> list[Metric]:
        """Record `values` at `step`, and return the points to send."""
        points = []
        for name, key in self._key_mapper.map_names(values).items():
            if (value := self._convert_value(key, values[name])) is None:
                continue
            is_new = self._values[key].get(step) != value
            self._values[key][step] = self._latest_values[key] = value
            # A resumed run repeats some steps, and MLflow would keep both points.
            if is_new and step > self._resume_steps.get(key, -1):
                points.append(self._create_point(key, value, step))
        return points

    def create_corrections(self) -> Iterator[Metric]:
        """Yield a point for each metric whose highest step holds an earlier attempt's value, not the latest one.

        A dataset repair causes this: the resumed run can end at a lower step than an earlier attempt reached.
        """
        for key, step in self._resume_steps.items():
            value, points = self._latest_values[key], self._sent_points[key]
            if step == max(points) and repr(points[step].value) != repr(value):  # repr: NaN equals NaN.
                yield self._create_point(key, value, step)

    def get_history(self, key: str) -> list[tuple[int, float]]:
        """Return the (step, value) pairs of the metric `key`, by ascending step."""
        return sorted(self._values[key].items())

    def get_latest_value(self, key: str) -> float | None:
        """Return the last recorded value of the metric `key`, or None."""
        return self._latest_values.get(key)

    def _create_point(self, key: str, value: float, step: int) -> Metric:
        # At equal steps MLflow orders by timestamp, so a superseding point needs a strictly later one.
        superseded = self._sent_points[key].get(step)
        timestamp_ms = max(get_time_ms(), superseded.timestamp + 1 if superseded else 0)
        point = self._sent_points[key][step] = Metric(key, value, timestamp_ms, step)
        return point

    def _convert_value(self, key: str, value: Any) -> float | None:
        try:
            return float(value)
        except TypeError, ValueError, OverflowError, RuntimeError:  # RuntimeError: a tensor with several elements.
            if key not in self._non_numeric_keys:
                self._non_numeric_keys.add(key)
                logger.warning("Metric %r is not logged: its value %.80r cannot be converted to a float.", key, value)
            return None


def get_time_ms() -> int:
    """Return the Unix time in milliseconds."""
    return round(time.time() * 1000)
