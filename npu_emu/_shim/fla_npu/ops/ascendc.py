from npu_emu import exports as _exports
from npu_emu.compat.linear_attention import causal_conv1d_fn, causal_conv1d_update, recurrent_gated_delta_rule

__getattr__, __dir__ = _exports.only_gaps(__name__, "chunk_kda_fwd recurrent_kda")
