"""The built-in plugins. They use `npu_emu.api` and nothing private, as any other plugin would.

PYTEST_DONT_REWRITE: the device may have started before pytest does.
"""
