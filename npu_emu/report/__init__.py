"""What `npu-emu check` gathers, and the forms in which it is shown."""
