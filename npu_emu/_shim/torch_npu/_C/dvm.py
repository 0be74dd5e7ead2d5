"""DVM's classes."""

from npu_emu.compiler.kernels.classes import DynGraphSplitKernel, DynKernel, GraphSplitKernel, TorchKernel
from npu_emu.dvm.builder import Builder as Kernel
from npu_emu.dvm.builder import IntArrayRef, NDObject, ScalarRef
from npu_emu.dvm.ir import DataType
