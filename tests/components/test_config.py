"""Parsing and validation of the four user-written YAML files."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import Discriminator, Field, Tag
from support.processes import start_emulated_rig

from griplab.components.config import Config, parse_yaml, validate_config
from griplab.components.errors import UserError
from griplab.components.rig.spec import get_builtin_rig_path, load_rig
from griplab.flows.lab.deployments import check_schedules
from griplab.flows.lab.schedules import ScheduleConfig
from griplab.flows.study.grid import read_study
from griplab.flows.tracking.config import read_tracking_config
from griplab.flows.workspace import Workspace

SCHEDULE = """timezone: Europe/Paris
schedules:
  soirée:
    cron: "0 1 * * *"
    steps:
      - train:
          task: valve
          settings: {td3.tau: 0.001}
      - promote
"""
STUDY = "name: étude\ntasks: valve\nsteps: 2000\nseeds: 2\ngrid:\n  td3.tau: [0.001, 0.01]\n"
RIG = get_builtin_rig_path("valve").read_text().replace("paper-valve", "pince-à-vanne") + "\n"
FILES = {
    "mlflow.yaml": ("experiment: expérience\nui_port: 5001\n", "ui_port"),
    "rig.yaml": (RIG, "name"),
    "schedules.yaml": (SCHEDULE, "timezone"),
    "study.yaml": (STUDY, "seeds"),
}
ENCODERS = {
    "Windows": lambda text: text.replace("\n", "\r\n").encode(),
    "old Mac": lambda text: text.replace("\n", "\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "no-break spaces": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
    "invisible characters": lambda text: text.replace(":", "\N{ZERO WIDTH SPACE}:\N{SOFT HYPHEN}").encode(),
    "exponent": lambda text: text.replace("0.001", "1e-3").replace("2000", "2e3").replace("31.5", "315e-1").encode(),
}


@pytest.fixture
def load_file(tmp_path, lab):
    def load_file(name, content):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return {
            "mlflow.yaml": lambda: read_tracking_config(Workspace(tmp_path)),
            "rig.yaml": lambda: load_rig(path),
            "schedules.yaml": lambda: check_schedules(tmp_path),
            "study.yaml": lambda: read_study(Workspace(lab), path),
        }[name]()

    return load_file


@pytest.mark.parametrize("name", FILES)
def test_encoding_and_whitespace_do_not_change_parsed_file(name, load_file):
    expected = load_file(name, FILES[name][0])
    assert not repr(expected).isascii()
    for encoder_name, encode in ENCODERS.items():
        assert load_file(name, encode(FILES[name][0])) == expected, encoder_name


@pytest.mark.parametrize("name", FILES)
def test_unknown_or_duplicate_key_error_names_file_and_key(name, load_file):
    text, key = FILES[name]
    with pytest.raises(UserError, match=f"{name}.*'{key}x'. Did you mean '{key}'"):
        load_file(name, f"{text}{key}x: 1\n")
    with pytest.raises(UserError, match=f'{name}, line .*duplicate key "{key}"'):
        load_file(name, f"{text}{key}: 1\n")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Europe/Paris", "Europe/Pariss", "Did you mean 'Europe/Paris'"),
        ("timezone: Europe/Paris", "", "needs? a time zone"),
        ("0 1 * * *", "0 25 * * *", "cron: Bad hour"),
        ("0 1 * * *", "* * * * * *", "Wrong number of fields"),
        ('cron: "0 1 * * *"', "every: 6", "a number and a unit"),
        ('cron: "0 1 * * *"', 'cron: "0 1 * * *"\n    every: 6h', "either cron or every"),
        ("soirée", "../up", "a schedule's name"),
        ("- train:", "- trian:", "Did you mean 'train'"),
        ("task:", "tusk:", "step 1 .*unknown key 'tusk'"),
        ("    task: valve", "task: valve", "not valid YAML|indented under the name"),
        ("valve", "vlave", "Unknown task"),
        ("td3.tau", "td3.tua", "Unknown setting"),
        ("- promote", "- promote: {rig: nowhere.yaml}", "step 2 .*nowhere.yaml"),
        ("steps:", "steps:\n      - evaluate", "no earlier step"),
        ("- train:", "- report: {runs: [latest]}\n      - train:", "no earlier step"),
        ("task: valve", "task: valve\n          steps: 900\n          episodes: 2", "`steps` or `episodes`, not both"),
        ("- train:", "- study: {file: missing.yaml}\n      - train:", "step 1 .*missing.yaml"),
        ("- train:", "- replay: {name: a, on: missing.yaml}\n      - train:", "step 1 .*missing.yaml"),
        ("- train:", "- fit-rig: {out: fitted.yaml}\n      - train:", "step 1 .*rig.yaml"),
        ("- train:", "- play: {run: a, video: missing/a.gif}\n      - train:", "`video` .*does not exist"),
        ("- train:", "- evaluate: {run: a, settings: {td3.tau: 0.1}}\n      - train:", "td3.tau has no effect"),
        ('"0 1 * * *"', "\u201c0 1 * * *\u201d", r"Line 4 has U\+201C \(left double quotation mark\)"),
        ("- train:", "\u2013 train:", r"Line 6 has U\+2013 \(en dash\)"),
        ("task: valve", "task\uff1avalve", r"Line 7 has U\+FF1A"),
        ("task: valve", "task: valve\x08", r"line 7 .*U\+0008"),
        ("task:", "t\u0430sk:", r"Did you mean 'task'.*U\+0430 \(cyrillic small letter a\)"),
        ("0.001", "1e\u22123", r"U\+2212 \(minus sign\)"),
    ],
)
def test_invalid_schedule_is_rejected_on_load(load_file, old, new, message):
    with pytest.raises(UserError, match=f"schedules.yaml.*({message})"):
        load_file("schedules.yaml", SCHEDULE.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds: 2", "seeds: 1500", "3,000 cells"),
        ("seeds: 2", "seeds: 0", "seeds: must be a list of seeds"),
        (STUDY, "", "tasks is missing"),
        ("seeds: 2", "presets: [dyna, td4]", "Unknown preset 'td4'"),
        ("seeds: 2", "episodes: 5", "not both"),
        ("seeds: 2", "variants: {slow: {td3.batch: 1}}", "variant slow: Unknown setting"),
        ("2000", "5", "before learning starts"),
        ("[0.001, 0.01]", "0.001", "must be a list"),
        ("0.01]", "-1]", "td3.tau"),
    ],
)
def test_invalid_study_is_rejected_on_load(load_file, old, new, message):
    with pytest.raises(UserError, match=f"study.yaml.*{message}"):
        load_file("study.yaml", STUDY.replace(old, new))


EXPONENTIAL_ALIASES = "".join(f"  a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}}}\n" for n in range(15))
NESTED_ALIASES = "".join(f"  a{n + 1}: &a{n + 1} [[[[*a{n}]]]]\n" for n in range(15))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (f"settings:\n  a0: &a0 {{x: 1, y: 2}}\n{EXPONENTIAL_ALIASES}", "over 50,000 values"),
        (f"settings:\n  a0: &a0 1\n{NESTED_ALIASES}", "nests over 20 levels"),
        ("settings: &s {td3: *s}", r"line 7: the alias \*s is inside"),
        ("settings: *s", "undefined alias"),
        ("settings: {replay.mirror: !!bool maybe}", "does not match its !! tag .'maybe'"),
        ("settings: {td3.tau: !!float ''}", "does not match its !! tag"),
        ("settings: {td3.tau: !!int x}", "not valid YAML"),
        ("settings: !!omap [a: 1, a: 2]", "line 7 has the tag"),
        ("settings: !!python/object/apply:print [1]", "line 7 has the tag"),
        ("settings: {[{a: 1}]: 1}", "not valid YAML"),
        ('variants: {"\\e[2Jslow": }', r"variants.\?\[2Jslow.*control characters"),
    ],
)
def test_unsafe_yaml_is_rejected(load_file, lines, message):
    with pytest.raises(UserError, match=f"study.yaml.*{message}") as error_info:
        load_file("study.yaml", STUDY + lines)
    assert str(error_info.value).isprintable()


@pytest.mark.parametrize(("timezone", "expected"), [("utc", "UTC"), ("america/new york", "America/New_York")])
def test_timezone_is_case_insensitive(timezone, expected):
    assert ScheduleConfig(cron="0 1 * * *", timezone=timezone, steps=["train"]).timezone == expected


def test_typographic_punctuation_is_preserved_in_strings():
    text = "Monday\u2019s \u201cbest\u201d \u2013 left"
    assert parse_yaml(f'a: {text}  # \u201cb\u201d\nb: "\u2013 1"', "file") == {"a": text, "b": "\u2013 1"}


def test_many_small_aliases_are_accepted():
    assert parse_yaml("a: &a {b: !!float 1}\nc: [" + "*a, " * 100 + "]", "file")["c"] == [{"b": 1.0}] * 100


def test_study_rejects_hardware_and_custom_drivers(load_file, tmp_path):
    with start_emulated_rig(tmp_path / "real.yaml"), pytest.raises(UserError, match="runs in simulation"):
        load_file("study.yaml", f"{STUDY}rig: real.yaml\n")
    (tmp_path / "custom.yaml").write_text(f"{RIG}driver: never_imported:Rig\n", encoding="utf-8")
    with pytest.raises(UserError, match="runs in simulation"):
        load_file("study.yaml", f"{STUDY}rig: custom.yaml\n")


def test_cell_key_changes_only_with_its_settings(load_file):
    def get_cell_keys(text):
        return {(cell.point["td3.tau"], cell.seed): cell.key for cell in load_file("study.yaml", text)[1]}

    before = get_cell_keys(STUDY)
    assert len(set(before.values())) == 4
    assert (
        before.items()
        < get_cell_keys(STUDY.replace("seeds: 2", "seeds: [1, 0, 7, 7]").replace("[0.0", "[0.1, 0.0")).items()
    )
    assert not set(before.values()) & set(get_cell_keys(STUDY + "settings: {td3.batch_size: 7}").values())


class Circle(Config):
    kind: Literal["circle"]
    radius: float = Field(gt=0)


class Square(Config):
    kind: Literal["square"]
    side: float


class ExampleConfig(Config):
    count: int = Field(1, ge=1, le=8)
    rate: float = Field(0.5, gt=0, lt=1)
    enabled: bool = True
    name: str = Field("a", min_length=1, max_length=3)
    driver: str | None = Field(None, pattern=r"^\w+(\.\w+)*:\w+$")
    code: str = Field("A", pattern="^[A-Z]$")
    mode: Literal["fast", "slow"] = "fast"
    sizes: tuple[int, ...] = Field((1, 2), min_length=2, max_length=3)
    point: tuple[float, float, float] = (0, 0, 0)
    every: timedelta | None = None
    seeds: Annotated[int, Field(ge=1)] | list[int] = 1
    gains: dict[Literal["all"] | int, float] | None = None
    shape: Annotated[Circle | Square, Field(discriminator="kind")] | None = None
    outline: Annotated[
        Annotated[Path, Tag("file")] | Annotated[Square, Tag("inline")],
        Discriminator(lambda value: "inline" if isinstance(value, dict) else "file"),
    ] = Path()


def get_error_lines(text):
    with pytest.raises(UserError) as error_info:
        validate_config(ExampleConfig, parse_yaml(text, "a.yaml"), "a.yaml")
    return str(error_info.value).splitlines()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("count: 0", "count: must be at least 1 (got 0). Increase it."),
        ("count: 9", "count: must be at most 8 (got 9). Decrease it."),
        ("rate: 0", "rate: must be greater than 0 (got 0). Increase it."),
        ("rate: 1.5", "rate: must be less than 1 (got 1.5). Decrease it."),
        ("point: [0, .nan, 0]", "point.1: must be a finite number (got nan). Replace the NaN"),
        ("count: 1.5", "count: must be an integer (got 1.5). Write a whole number"),
        ("count:", "count: must be an integer (got no value). Write a whole number"),
        ("rate: 0,5", "rate: must be a number (got '0,5'). Write it with a decimal point"),
        ("enabled: maybe", "enabled: must be true or false (got 'maybe'). Write one of"),
        ("name: 7", "name: must be a string (got 7). Write one value, in quotes."),
        ("name: ''", "name: must have 1 or more characters (got ''). Lengthen it."),
        ("name: abcd", "name: must have 3 or fewer characters (got 'abcd'). Shorten it."),
        ("driver: rig.py", "driver: must have the form module:Class (got 'rig.py'). Correct"),
        ("code: a", "code: must match the regular expression ^[A-Z]$ (got 'a'). Correct"),
        ("mode: quick", "mode: must be 'fast' or 'slow' (got 'quick'). Use one of these values."),
        ("sizes: 1", "sizes: must be a list (got 1). Write it in brackets"),
        ("sizes: [1]", "sizes: must have 2 or more items (got [1]). Add items."),
        ("sizes: [1, 2, 3, 4]", "sizes: must have 3 or fewer items (got [1, 2, 3, 4]). Remove items."),
        ("sizes: [1, x]", "sizes.1: must be an integer (got 'x')."),
        ("point: [1]", "point: must have 3 items (got [1]). Add items."),
        ("every: soon", "every: must be a duration (got 'soon'). Write a number and a unit"),
        ("seeds: x", "seeds: must be an integer or be a list (got 'x'). Use one of these forms."),
        ("seeds: 0", "seeds: must be at least 1 (got 0)."),
        ("seeds: [1, x]", "seeds.1: must be an integer (got 'x')."),
        ("gains: {x: 1}", "gains.x: must be 'all' or be an integer (got 'x')."),
        ("gains: 3", "gains: must be a mapping (got 3). Write `key: value` lines"),
        ("shape: {kind: oval}", "shape.kind: must be 'circle' or 'square' (got 'oval')."),
        ("shape: {radius: 1}", "shape.kind is missing. Add this required key."),
        ("shape: {kind: circle, radius: 0}", "shape.radius: must be greater than 0 (got 0)."),
        ("shape: {kind: square, side: 1, sied: 1}", "unknown key 'shape.sied'. Did you mean 'side'?"),
        ("outline: {kind: square}", "outline.side is missing."),
        ("outline: 3", "outline: must be a path (got 3)."),
        ("name: {url: 'rtsp://me:secret@camera'}", "name: must be a string (got a mapping)."),
        ("[a]", "must be a mapping (got a list of length 1)."),
    ],
)
def test_error_names_key_limit_value_and_fix(text, expected):
    (line,) = get_error_lines(text)
    assert line.startswith(f"a.yaml: {expected}")


def test_all_errors_are_reported_one_per_line():
    lines = get_error_lines("count: 0\nrate: 2\nenabled: 5\nmode: x\nsizes: [1]\nseeds: x")
    keys = ["count", "rate", "enabled", "mode", "sizes", "seeds"]
    assert [line.split(": ")[:2] for line in lines] == [["a.yaml", key] for key in keys]


def test_error_count_is_capped():
    lines = get_error_lines("".join(f"key{index}: 1\n" for index in range(80)))
    assert len(lines) == 51 and lines[-1].startswith("a.yaml: 30 more not shown.")
