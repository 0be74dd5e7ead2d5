"""The older operators of torch_npu, most of them deprecated, which models written for the first chips still call."""
