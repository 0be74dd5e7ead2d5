"""Importing this makes `dvm` the sub-backend."""

from npu_emu.compiler.options import DvmMlirFusionPatch

DvmMlirFusionPatch.enable()
