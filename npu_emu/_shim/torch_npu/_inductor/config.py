"""The switches of tiling. Each is read from its variable or the chip, unless a program assigns it here."""

from npu_emu.core import session as _session
from npu_emu_plugins.tiling import switches as _switches

__getattr__ = _switches.serve(globals(), lambda: _session.current().profile)
