"""The built-in plugin's rules, asked about FX nodes."""

import functools as _functools

from npu_emu.compiler.lowering import to_dvm_dtype
from npu_emu.compiler.nodes import fx_rule as _rule
from npu_emu.core.operators import overload as _overload
from npu_emu_plugins.dvm import operators as _operators
from npu_emu_plugins.dvm import support as _support

DVM_SUPPORT_TYPE = sorted(_operators.NARROW, key=str)
DVM_SUPPORT_FLOAT_TYPE = sorted(_operators.FLOATS, key=str)
DVM_OP_REGISTRY = {
    _overload(name): (entry.lower, _rule(_support.emitter_obstacle)) for name, entry in _operators.OPERATORS.items()
}

common_rule = _rule(_functools.partial(_support.type_obstacle, _operators.FLOATS))
cast_rule = _rule(_functools.partial(_support.type_obstacle, _operators.ANY))
full_rule = _rule(_functools.partial(_support.type_obstacle, _operators.NARROW))
where_rule = _rule(_functools.partial(_support.type_obstacle, _operators.NUMBERS))
mm_rule = _rule(_support.matmul_obstacle)
