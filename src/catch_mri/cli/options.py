"""Flags that several commands share. Those of a fill are generated from `Options`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from catch_mri.core.options import Options, get_flag_name, get_option_spec
from catch_mri.core.version import __version__


def print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"catch {__version__}")
        raise typer.Exit


def _build_annotation(option: dataclasses.Field[Any]) -> Any:
    """The annotation from which Typer builds the flag of one field of `Options`."""
    spec = get_option_spec(option)
    flag = Option(
        get_flag_name(option),
        *spec.aliases,
        help=spec.help,
        min=spec.minimum,
        max=spec.maximum,
        metavar=spec.metavar,
    )
    return Annotated[spec.value_type | None if option.default is None else spec.value_type, flag]


FLAGS = {option.name: _build_annotation(option) for option in dataclasses.fields(Options)}

Version = Annotated[
    bool, Option("--version", callback=print_version, is_eager=True, help="Show the version.")
]
Qc = Annotated[bool, Option(help="Write the review page, catch-qc.html.")]
if TYPE_CHECKING:
    Threads = int | None
else:
    Threads = FLAGS["threads"]


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's `options` parameter with one flag for each field of its class.

    A field that the command declares as a parameter of its own is left to the command.
    """
    parameters = dict(inspect.signature(command).parameters)
    options_class = parameters.pop("options").annotation
    flags = [
        inspect.Parameter(
            option.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=option.default,
            annotation=FLAGS[option.name],
        )
        for option in dataclasses.fields(options_class)
        if option.name not in parameters
    ]

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        values = {flag.name: arguments.pop(flag.name) for flag in flags}
        command(**arguments, options=options_class(**values))

    signature = inspect.Signature([*parameters.values(), *flags])
    run_command.__signature__ = signature  # type: ignore[attr-defined]
    run_command.__annotations__ = {
        name: parameter.annotation for name, parameter in signature.parameters.items()
    }
    return run_command
