"""The `npu-emu` command."""
