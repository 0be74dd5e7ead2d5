"""Operators of other packages that vllm-ascend calls, and for which it has no fallback."""
