"""The schema and parser of schedules.yaml."""

import re
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Self
from zoneinfo import available_timezones

from prefect.schedules import Cron
from pydantic import AfterValidator, Field, field_validator, model_validator

from ...components.config import Config, read_config, validate_config
from ...components.errors import UserError, suggest_choice
from ..workspace import Workspace

INTERVAL_UNITS = {"s": "seconds", "m": "minutes", "min": "minutes", "h": "hours", "d": "days"}
MIN_INTERVAL, MAX_INTERVAL = timedelta(seconds=10), timedelta(days=366)
MAX_SCHEDULES = MAX_STEPS = 50
CRON_FIELDS = ("minute", "hour", "day", "month", "weekday")
CRON_HINT = 'Give minute, hour, day, month and weekday, as in "30 1 * * *"'
STILL_RUNNING_MESSAGE = "The previous run of this schedule is still in progress."


def _normalize_timezone(name: str) -> str:
    """Return the IANA spelling of `name`. IANA names never differ in case alone."""
    timezones = {timezone.casefold(): timezone for timezone in available_timezones()}
    if (timezone := timezones.get(name.strip().replace(" ", "_").casefold())) is None:
        hint = suggest_choice(name, timezones.values())
        hint = hint if hint.startswith("Did") else "Give an IANA name such as UTC or Europe/Paris."
        raise ValueError(f"unknown time zone. {hint}")
    return timezone


def _validate_schedule_name(name: str) -> str:
    if not re.fullmatch(r"\w([\w .-]{0,48}\w)?", name):
        raise ValueError(
            "a schedule's name must have at most 50 letters, digits, spaces, dots and dashes, "
            "and start and end with a letter or digit"
        )
    return name


def _is_valid_cron(cron: str) -> bool:
    try:
        Cron(cron)
    except ValueError:
        return False
    return True


TimezoneName = Annotated[str, AfterValidator(_normalize_timezone)]
StepConfig = dict[str, dict[str, Any] | None]
"""One flow's name, mapped to its parameters."""


class ScheduleConfig(Config):
    """One entry of schedules.yaml. It has either `cron` or `every`."""

    cron: str | None = None
    """Minute, hour, day, month and weekday. Requires `timezone`."""
    every: timedelta | None = None
    """The interval between runs, such as 90s, 45min, 6h or 2d."""
    timezone: TimezoneName | None = None
    active: bool = True
    """If false, the schedule can only be started manually."""
    steps: list[StepConfig] = Field(min_length=1, max_length=MAX_STEPS)

    @field_validator("cron")
    @classmethod
    def _validate_cron(cls, cron: str | None) -> str | None:
        if cron is None:
            return None
        fields = cron.split()
        if len(fields) != len(CRON_FIELDS):
            raise ValueError(f"Wrong number of fields: {len(fields)} instead of {len(CRON_FIELDS)}. {CRON_HINT}")
        for index, name in enumerate(CRON_FIELDS):  # One at a time, because Prefect does not name the invalid field.
            if not _is_valid_cron(" ".join(["*"] * index + [fields[index]] + ["*"] * (len(fields) - index - 1))):
                raise ValueError(f"Bad {name} {fields[index]!r:.60}. {CRON_HINT}")
        return " ".join(fields)

    @field_validator("every", mode="before")
    @classmethod
    def _parse_interval(cls, text: object) -> timedelta | None:
        if text is None:
            return None
        if match := re.fullmatch(r"(\d{1,8}(?:\.\d+)?)\s*(s|m|min|h|d)", str(text).strip()):
            interval = timedelta(**{INTERVAL_UNITS[match[2]]: float(match[1])})
            if MIN_INTERVAL <= interval <= MAX_INTERVAL:
                return interval
        raise ValueError("give a number and a unit (s, min, h or d) between 10s and 366d, such as 6h")

    @field_validator("steps", mode="before")
    @classmethod
    def _normalize_steps(cls, steps: Any) -> Any:
        if not isinstance(steps, list):
            return steps
        if any(isinstance(step, dict) and len(step) != 1 for step in steps):
            raise ValueError("each step must name exactly one flow, with its parameters indented under the name")
        return [{step: None} if isinstance(step, str) else step for step in steps]

    @model_validator(mode="after")
    def _validate_timing(self) -> Self:
        if (self.cron is None) == (self.every is None):
            raise ValueError("give either cron or every")
        if self.cron and not self.timezone:
            raise ValueError("cron needs a time zone. Add one, as in `timezone: Europe/Paris`")
        return self


class _SchedulesFile(Config):
    timezone: TimezoneName | None = None
    schedules: dict[Any, Any] | None = Field(None, max_length=MAX_SCHEDULES)


class _SingleScheduleFile(Config):
    """Wraps one schedule, so that validation errors give the full key path in the file."""

    schedules: dict[Annotated[str, AfterValidator(_validate_schedule_name)], ScheduleConfig]


@dataclass
class ScheduleSet:
    """The valid schedules and the error message of each invalid one, by name."""

    schedules: dict[str, ScheduleConfig] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    def require_valid_schedule(self) -> None:
        """Raise a UserError with all errors if there are schedules and none is valid."""
        if self.errors and not self.schedules:
            raise UserError("\n".join(self.errors.values()))


def get_schedules_path(workspace: Workspace) -> Path:
    return workspace.root / "schedules.yaml"


def read_schedules(workspace: Workspace) -> ScheduleSet:
    """Parse each schedule of `workspace` separately, so that an invalid one does not disable the others.

    Raises:
        UserError: The file is not valid YAML, or its top-level keys are invalid.
    """
    path, schedule_set = get_schedules_path(workspace), ScheduleSet()
    file_config = read_config(_SchedulesFile, path) if path.exists() else _SchedulesFile()
    for name, values in (file_config.schedules or {}).items():
        if isinstance(values, dict):
            values = values | {"timezone": values.get("timezone") or file_config.timezone}
        try:
            parsed = validate_config(_SingleScheduleFile, {"schedules": {name: values}}, str(path))
            schedule_set.schedules |= parsed.schedules
        except UserError as error:
            schedule_set.errors[str(name)] = str(error)
    return schedule_set
