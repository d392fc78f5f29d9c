"""Derive a command's signature and help text from the parameter dataclass of its flow."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, get_type_hints

from cyclopts import Parameter

from ..flows.parameters import FlowParameters, get_json_schema, parse_assignments
from .options import DEFAULT_OPTIONS, CommonOptions

FlowArguments = dict[str, Any]
"""The keyword arguments of a flow."""
Command = Callable[..., int | None]
Device = Annotated[
    Literal["cpu", "cuda"] | None, Parameter(help="The device for gradient updates.", show_default=False)
]


def define_flow_command(
    parameters_class: type[FlowParameters], *, device: bool = False, omit: Iterable[str] = ()
) -> Callable:
    """Return a decorator that makes a command of a function `(arguments, common, *, extra options)`.

    Args:
        parameters_class: Its first field becomes the positional argument, `settings` becomes `--set`, and every other
            field becomes an option. Its docstring becomes the command's help.
        device: Whether to add `--device`, a shorthand for the setting `compute.device`.
        omit: Fields that get no generated option.
    """

    def decorate(function: Command) -> Command:
        extra_options = {
            name: parameter
            for name, parameter in inspect.signature(function).parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY
        }
        flow_options = _build_flow_options(parameters_class, {"workspace", *omit})
        if device:
            flow_options.append(_build_option("device", Device, None))

        def invoke_command(*args: Any, common: CommonOptions = DEFAULT_OPTIONS, **kwargs: Any) -> int | None:
            extra_arguments = {name: kwargs.pop(name) for name in extra_options if name in kwargs}
            arguments = {flow_options[0].name: args[0]} if args else {}
            arguments |= kwargs | {"workspace": common.workspace}
            if settings := _parse_settings(arguments.pop("settings", ()), arguments.pop("device", None)):
                arguments["settings"] = settings
            return function(arguments, common, **extra_arguments)

        invoke_command.__name__, invoke_command.__doc__ = function.__name__, parameters_class.__doc__
        options = [*flow_options, *extra_options.values(), _build_option("common", CommonOptions, DEFAULT_OPTIONS)]
        invoke_command.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
        invoke_command.__annotations__ = {option.name: option.annotation for option in options}
        return invoke_command

    return decorate


def _build_flow_options(parameters_class: Any, omitted_fields: set[str]) -> list[inspect.Parameter]:
    properties, options = get_json_schema(parameters_class)["properties"], []
    types = get_type_hints(parameters_class)  # Drops the constraints: the flow validates them, with its own messages.
    for field in dataclasses.fields(parameters_class):
        if field.name in omitted_fields:
            continue
        description = properties[field.name]["description"].replace("\n", " ")
        default = inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default
        annotation: Any = Annotated[types[field.name], Parameter(help=description, negative="")]
        if field.name == "settings":
            description = f"KEY=VALUE, repeatable. {description}"
            set_option = Parameter(name="--set", negative="", show_default=False, help=description)
            annotation, default = Annotated[tuple[str, ...], set_option], ()
        options.append(_build_option(field.name, annotation, default))
    return [options[0].replace(kind=inspect.Parameter.POSITIONAL_ONLY), *options[1:]]


def _build_option(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _parse_settings(assignments: Iterable[str], device: str | None) -> dict[str, Any]:
    device_setting = {"compute.device": device} if device else {}
    return device_setting | parse_assignments(assignments, "--set")
