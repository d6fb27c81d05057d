"""Generates typer flags from dataclass fields annotated as `Annotated[type, flag, *markers]`."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_args

import typer

Command = TypeVar("Command", bound=Callable[..., None])

SINGLE_USE = "single use"
"""Marks a text flag that reaches the command as a list, so that a repetition can be rejected."""
REPEATED = "repeated"
"""Marks a text flag that may be given several times."""


def add_option_flags(options_class: type) -> Callable[[Command], Command]:
    """Replace a command's `**kwargs` with one flag per field of the dataclass `options_class`."""

    def decorate_command(command: Command) -> Command:
        *arguments, _ = inspect.signature(command).parameters.values()
        flags = map(_convert_field, inspect.signature(options_class).parameters.values())
        command.__signature__ = inspect.Signature([*arguments, *flags])  # type: ignore[attr-defined]
        return command

    return decorate_command


def _convert_field(field: inspect.Parameter) -> inspect.Parameter:
    _, flag, *markers = get_args(field.annotation)
    if SINGLE_USE in markers or REPEATED in markers:
        return field.replace(annotation=Annotated[list[str] | None, flag])
    if flag.parser:  # typer rejects union types, so a field with its own parser is declared as str.
        return field.replace(annotation=Annotated[str, flag])
    return field


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"edgeclf {version('edgeclf')}")
        raise typer.Exit


VersionFlag = Annotated[
    bool,
    typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True),
]


def make_flag(help: str, panel: str | None = None, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, case_sensitive=False, **settings)


def make_path_flag(help: str, panel: str | None = None) -> Any:
    return make_flag(help, panel, parser=str, metavar="PATH")


def make_numbers_flag(help: str, panel: str) -> Any:
    return make_flag(help, panel, parser=parse_numbers, metavar="NUMBERS")


def parse_numbers(text: str | None, flag: str | None = None) -> tuple[float, ...] | None:
    """Parse `0.5,0.5,0.5`, with or without the spaces and brackets of a pasted list."""
    try:
        return tuple(map(float, text.strip("[]() ").replace(",", " ").split())) if text else None
    except ValueError as error:
        message = f"expected comma-separated numbers, got {text!r}"
        raise typer.BadParameter(message, param_hint=flag) from error
