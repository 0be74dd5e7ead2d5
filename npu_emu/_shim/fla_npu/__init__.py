"""vllm-ascend imports this for every model, and calls it for linear attention."""
