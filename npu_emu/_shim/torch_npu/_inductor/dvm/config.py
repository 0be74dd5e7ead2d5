"""DVM's switches. Each has its default until a program assigns it here."""

from npu_emu.compiler.options import dvm_switch as __getattr__
