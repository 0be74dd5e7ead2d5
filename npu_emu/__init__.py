"""Huawei Ascend NPUs, emulated for PyTorch.

Every `import torch` imports this module, so it imports nothing of its own until a name is used.

PYTEST_DONT_REWRITE: with `NPU_SOC` set it is imported before pytest starts, which pytest would warn about.
"""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from npu_emu._activation import activate, current_soc, use
    from npu_emu.compiler.partitioner import NpuPartitioner
    from npu_emu.errors import BuildError, ConfigError, NotEmulatedError, PluginError, ProfileError
    from npu_emu.estimation.summary import estimate
    from npu_emu.findings import Finding, record

__all__ = [
    "BuildError",
    "ConfigError",
    "Finding",
    "NotEmulatedError",
    "NpuPartitioner",
    "PluginError",
    "ProfileError",
    "activate",
    "current_soc",
    "estimate",
    "record",
    "use",
]


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name == "NpuPartitioner":
        return import_module("npu_emu.compiler.partitioner").NpuPartitioner
    if name == "estimate":
        return import_module("npu_emu.estimation.summary").estimate
    if name in __all__:
        home = "errors" if name.endswith("Error") else "findings" if name in ("Finding", "record") else "_activation"
        return getattr(import_module(f"npu_emu.{home}"), name)
    raise AttributeError(f"module 'npu_emu' has no attribute {name!r}")


def _autoload() -> None:
    """Run by torch at the end of `import torch`."""
    from importlib import import_module

    if os.environ.get("NPU_SOC", "").strip():
        with import_module("npu_emu.host").without_collecting():
            import_module("npu_emu._activation").start_from_environment()
    elif "npu-emu-check-" in os.environ.get("NPU_EMU_CHECK", ""):  # a launcher under `check` has dropped NPU_SOC
        import_module("npu_emu.report.journal").note_emulator_off()
