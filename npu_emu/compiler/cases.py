"""`dvm.config.dump_fx_test`: a standalone test for each kernel, against the operators that it replaces."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import torch

from npu_emu.compiler.lowering import KernelWriter
from npu_emu.compiler.printing import Printer, header
from npu_emu.compiler.steps import symbols_in

_FOLDER = "dvm_fx_regression_cases"
_SIZE_WITHOUT_HINT = 8


def _example(value: Any, show: Printer) -> str:
    if not isinstance(value, torch.Tensor):
        return show(value)
    options = f"dtype={value.dtype}, device='{value.device}', low=0, high=2"
    return f"torch.testing.make_tensor({show(list(value.shape))}, {options})"


def dump(kernel: KernelWriter) -> None:
    show, group = Printer(), kernel.group
    inputs = group.inputs()
    values = [step.value for step in (*inputs, *group.steps)]
    numbers = [(each.shape, each.stride()) if isinstance(each, torch.Tensor) else each for each in values]
    symbols = symbols_in([numbers, [(step.args, step.kwargs) for step in group.steps]])
    hints = getattr(group.steps[0].value.fake_mode.shape_env, "backed_var_to_val", {})
    results = ", ".join(step.name for step in kernel.stored)
    lines = [
        *(f"{symbol} = {hints.get(symbol, _SIZE_WITHOUT_HINT)}" for symbol in sorted(symbols, key=str)),
        *(f"{step.name} = {_example(step.value, show)}" for step in inputs),
        *map(show.call, group.steps),
        f"unfused__ = [{results}]",
        kernel.call,
        *kernel.layouts,
        f"torch.testing.assert_close([{results}], unfused__, atol=2e-2, rtol=2e-2, equal_nan=True)",
    ]
    body = "".join(f"    {line}\n" for line in lines)
    main = 'if __name__ == "__main__":\n    test_case()\n'
    text = "\n\n".join([header(with_dvm=True), kernel.source, f"def test_case():\n{body}", main])
    Path(_FOLDER).mkdir(exist_ok=True)
    Path(_FOLDER, f"test_{kernel.name}_{hashlib.sha256(text.encode()).hexdigest()[:8]}.py").write_text(text)
