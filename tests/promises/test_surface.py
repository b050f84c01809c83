"""What programs are written against: flags, functions, results, events and exit codes. It may only grow."""

import dataclasses
import inspect
import os
import typing
from enum import Enum, EnumType
from pathlib import Path

import typer
from pydantic import BaseModel

import skyiac
from skyiac import events
from skyiac.cli.main import app
from skyiac.errors import ExitCode

RECORD = Path(__file__).with_name("surface.txt")


def command_line(command, name="skyiac"):
    """What must be given is one fact, so that adding to it is a break too."""
    yield f"{name} requires [{', '.join(one.name for one in command.params if one.required)}]"
    for place, argument in enumerate(one for one in command.params if one.param_type_name == "argument"):
        yield f"{name} argument {place} {'any number' if argument.nargs < 0 else 'one'}"
    for option in (one for one in command.params if one.param_type_name == "option"):
        kind = "flag" if option.is_flag else "values" if option.multiple else "value"
        yield from (f"{name} {flag} {kind}" for flag in (*option.opts, *option.secondary_opts))
        if isinstance(choices := option.type_descriptor.annotation, EnumType):
            yield from (f"{name} {option.opts[0]} takes {choice.value}" for choice in choices)
    for word, part in getattr(command, "commands", {}).items():
        yield from () if part.hidden else command_line(part, f"{name} {word}")


def call(name, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"{name}() requires [{', '.join(one.name for one in parameters if one.default is one.empty)}]"
    for place, one in enumerate(parameters):
        is_plain = isinstance(one.default, bool | int | float | str | tuple | None)
        where = "by name" if one.kind == one.KEYWORD_ONLY else f"at {place}"
        yield f"{name}() {one.name} {where}" + f" = {one.default!r}" * is_plain


def values(hint, seen):
    """The keys of every model within a type, and the words that each may be."""
    for part in typing.get_args(hint) if typing.get_origin(hint) is not typing.Literal else ():
        yield from values(part, seen)
    if not isinstance(hint, type) or hint in seen or not hint.__module__.startswith("skyiac."):
        return
    seen.add(hint)
    if issubclass(hint, Enum):
        yield from (f"{hint.__name__}.{one.name} = {one.value!r}" for one in hint)
    elif issubclass(hint, BaseModel):
        hint.model_rebuild()
        for key, field in (hint.model_fields | hint.model_computed_fields).items():
            inner = getattr(field, "annotation", None) or field.return_type
            yield f"{hint.__name__}.{key}"
            yield from (f"{hint.__name__}.{key} may be {word}" for word in words(inner))
            yield from values(inner, seen)


def words(hint):
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    return [word for part in typing.get_args(hint) for word in words(part)]


def surface():
    seen = set()
    yield from command_line(typer.main.get_command(app))
    yield from values(ExitCode, seen)
    for name, thing in ((name, getattr(skyiac, name)) for name in dir(skyiac)):
        if isinstance(thing, type) and issubclass(thing, Exception):
            yield f"{name} is a {thing.__base__.__name__} that exits {int(thing.exit_code)}"
            continue
        yield from call(name, thing)
        if inspect.isfunction(thing):
            result = inspect.signature(thing).return_annotation
            yield from values(
                eval(result, inspect.unwrap(thing).__globals__) if isinstance(result, str) else result, seen
            )
    for event in typing.get_args(events.Event):
        yield from (f"events.{event.__name__}.{field.name}" for field in dataclasses.fields(event))


def test_nothing_that_was_released_has_gone_and_all_that_is_new_is_recorded():
    now, recorded = set(surface()), set(RECORD.read_text().splitlines())
    assert sorted(recorded - now) == [], "programs rely on these"
    if os.environ.get("UPDATE_GOLDEN"):
        RECORD.write_text("".join(f"{line}\n" for line in sorted(now)))
    else:
        assert sorted(now - recorded) == [], "record these with UPDATE_GOLDEN=1"
