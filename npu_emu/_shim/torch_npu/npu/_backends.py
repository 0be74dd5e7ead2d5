from npu_emu.runtime.controls import SDP_SWITCHES as _SDP_SWITCHES
from npu_emu.runtime.controls import preferred_linalg_library, sdp_kernel
from npu_emu.runtime.devices import get_soc_version

globals().update(_SDP_SWITCHES)
