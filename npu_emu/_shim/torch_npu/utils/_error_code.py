from functools import partial as _partial

from npu_emu.errors import ErrorCode as ErrCode
from npu_emu.errors import error_suffix as _suffix

pta_error = _partial(_suffix, "PTA")
ops_error = _partial(_suffix, "OPS")
dist_error = _partial(_suffix, "DIST")
