from npu_emu.runtime import exports as _exports

__getattr__, __dir__ = _exports.only_gaps(
    __name__, "all_gather_into_tensor_uneven is_hccl_available reduce_scatter_tensor_uneven reinit_process_group"
)
