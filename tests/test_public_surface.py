"""What users may rely on. Add a line to public_surface.txt for a new name; never change or remove one.

Run as a script, this prints the present surface.
"""

import argparse
import dataclasses
import enum
import inspect
import re
from importlib import import_module, metadata
from pathlib import Path
from typing import get_args

import msgspec

from npu_emu import findings, hookspecs, rules
from npu_emu.cli.main import _parser
from npu_emu.testing import _pytest

ROOT = Path(__file__).parents[1]
MODULES = ("npu_emu", "npu_emu.api", "npu_emu.compiler", "npu_emu.testing")


def _arguments(path, function):
    """One line for each, so that a later optional argument changes no line."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    for position, each in enumerate(parameters):
        place = "keyword" if each.kind is each.KEYWORD_ONLY else position
        if not each.name.startswith("_"):
            yield f"{path}({each.name}: {place}{'' if each.default is each.empty else ', optional'})"


def _members(path, kind):
    if issubclass(kind, enum.Enum):
        fields = list(kind.__members__)
    elif issubclass(kind, msgspec.Struct):
        fields = kind.__struct_fields__
    else:
        fields = getattr(kind, "_fields", ())
    yield from (f"{path}.{name}" for name in fields)
    if dataclasses.is_dataclass(kind):
        yield from _arguments(path, kind)
    for name, member in vars(kind).items():
        if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
            yield f"{path}.{name}"
            yield from _arguments(f"{path}.{name}", member) if callable(member) else ()


def _names():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield path
            if inspect.isclass(value):
                yield from _members(path, value)
            elif inspect.isfunction(value):
                yield from _arguments(path, value)


def _hooks():
    for name, hook in vars(hookspecs).items():
        if name.startswith("npu_"):
            yield f"hook {name}"
            yield from (f"hook {name}({argument})" for argument in inspect.signature(hook).parameters)


def _commands():
    commands = next(each for each in _parser()._actions if isinstance(each, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        yield f"npu-emu {name}"
        flags = (flag for action in parser._actions for flag in action.option_strings)
        yield from (f"npu-emu {name} {flag}" for flag in flags if flag not in ("-h", "--help"))


def _variables():
    source = "".join(path.read_text() for path in (ROOT / "npu_emu").rglob("*.py"))
    return (f"variable {name}" for name in re.findall(r'"(NPU_EMU_[A-Z_]+|NPU_SOC)"', source))


def _pytest_names():
    source = inspect.getsource(_pytest)
    yield from (f"pytest {name}" for name in re.findall(r'add(?:option|ini)\(\s*"([\w-]+)"', source))
    yield from (f"pytest marker {name}" for name in re.findall(r'"(\w+)\(\*chips', source))


def _words():
    """Those that users and plugins spell out."""
    yield from (f"finding kind {kind}" for kind in get_args(findings.Kind))
    yield from (f"runtime event {kind}" for kind in rules.EVENT_KINDS)
    yield from (
        f"plugin {point.name}" for point in metadata.distribution("npu-emu").entry_points.select(group="npu_emu")
    )


def surface():
    return sorted({*_names(), *_hooks(), *_commands(), *_variables(), *_pytest_names(), *_words()})


def test_the_public_surface_is_the_pinned_one():
    assert surface() == (ROOT / "tests/public_surface.txt").read_text().splitlines()


if __name__ == "__main__":
    print("\n".join(surface()))
