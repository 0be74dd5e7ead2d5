"""As upstream's does, importing this package points torch's device-generic tests at the npu."""

from npu_emu.testing._upstream import generic as _generic

__all__: list[str] = []

_generic.target_npu()
