"""`npu-emu explain`: an operator's rule on each chip, and who says so."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Iterator

import torch

from npu_emu import _startup
from npu_emu.cli.output import console
from npu_emu.core import dispatcher, operators
from npu_emu.core import session as sessions
from npu_emu.errors import ConfigError, did_you_mean
from npu_emu.report import chips, parsing
from npu_emu.rules import Check, Operator, Rule

_PREFIXES = ("torch_npu.", "torch.", "ops.", "nn.", "functional.", "Tensor.", "F.")
_PLACES = {
    "device": "runs on the chip",
    "cpu": "falls back to the CPU",
    "nowhere": "is refused",
    "pieces": "runs as the operators that torch composes it of",
}


def _overloads(text: str) -> list[str]:
    """The overloads that a name means: one if it is given, else all of the operator's."""
    name = text.strip()
    for prefix in _PREFIXES:
        name = name.removeprefix(prefix)
    name = re.sub(r"^(aten|npu)\.", r"\1::", re.sub(r"^(linalg|fft|special)\.", r"\1_", name))
    known = torch._C._dispatch_get_all_op_names()
    for full in [name] if "::" in name else [f"aten::{name}", f"npu::{name}"]:
        exact = full.removesuffix(".default")
        if found := sorted(each for each in known if each == exact or each.startswith(f"{full}.")):
            return found
    spellings = {each.partition("::")[2] for each in known if each.startswith(("aten::", "npu::"))}
    if "." not in name:
        spellings = {each.partition(".")[0] for each in spellings}
    raise ConfigError(f"No operator is named {text!r}.{did_you_mean(name.rpartition('::')[2], spellings)}")


def _credit(answer: Rule | Check) -> str:
    evidence = f"; {answer.source} (confidence: {answer.confidence or 'unknown'})" if answer.source else ""
    return f"[plugin {answer.plugin or 'none'}{evidence}]"


def _out_overload(op: Operator) -> Operator | None:
    """A structured operator without a kernel of its own allocates its result and calls this."""
    if not operators.has_kernel(op.name, operators.STRUCTURED):
        return None
    base = operators.split(op.name)[0].removesuffix("_")
    inputs = [(each.name, str(each.type)) for each in op.schema.arguments]
    for name in sorted(each for each in operators.aten_names() if each.startswith(f"{base}.")):
        arguments = operators.describe(name).schema.arguments
        taken = [(each.name, str(each.type)) for each in arguments if not each.is_out]
        if taken == inputs and len(arguments) > len(inputs) and operators.has_kernel(name, "CPU"):
            return operators.describe(name)
    return None


def _lines(session: sessions.Session, op: Operator) -> list[str]:
    placed, *constraints = dispatcher.answers(session, op)
    rule = dispatcher.rule_for(session, op)
    if placed.where == "pieces" and (target := _out_overload(op)):
        first, *rest = _lines(session, target)
        return [f"calls {target.name}, which {first}", *rest]
    lines = [f"{_PLACES[placed.where or 'device']} {_credit(placed)}"]
    if placed.where == "cpu" and not operators.has_host_kernel(op):
        lines.append("then fails, since torch has no CPU kernel for it")
    if placed.warning:
        lines.append(f"warns: {placed.warning}")
    if placed.refusal:
        lines.append(f"raises: {str(placed.refusal()).splitlines()[0]}")
    if op.name.startswith("npu::") and rule.kernel is None:
        lines.append("is not emulated: a call raises NotEmulatedError")
    for name, check in rule.checks.items():
        if check:
            lines.append(f"{name}: {check.summary or 'a check of the arguments'} {_credit(check)}")
    return lines + [f"{answer.summary} {_credit(answer)}" for answer in constraints if answer.summary]


def _chips(options: Namespace) -> list[chips.Chip]:
    if options.soc:
        return chips.named(parsing.words(options.soc))
    return chips.named(["all", options.environment_soc] if options.environment_soc else ["all"])


def _explanations(session: sessions.Session, text: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """A title and lines for each overload, and for each other layout that the chip's table lists."""
    for name in _overloads(text):
        for layout in operators.KEYS:
            if layout == "dense" or session.profile.table_row(name, layout):
                title = name if layout == "dense" else f"{name} on {layout} tensors"
                yield title, tuple(_lines(session, operators.describe(name, layout)))


def run(options: Namespace) -> int:
    answers: dict[str, dict[tuple[str, ...], list[str]]] = {}
    for chip in _chips(options):
        with _startup.use(chip.spelling):
            session = sessions.current()
            _startup.register_kernels(session)
            for title, lines in _explanations(session, options.op):
                answers.setdefault(title, {}).setdefault(lines, []).append(chip.name)
    terminal = console()
    for title in sorted(answers):
        terminal.print(title, style="bold")
        for lines, names in answers[title].items():
            terminal.print(f"  {', '.join(names)}", style="cyan")
            for line in lines:
                terminal.print(f"    {line}", soft_wrap=True)
    return 0
