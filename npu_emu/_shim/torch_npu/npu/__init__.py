"""`torch.npu`."""

from npu_emu.core.session import call_when_started as _lazy_call
from npu_emu.core.session import in_bad_fork as _is_in_bad_fork
from npu_emu.runtime import random as _random
from npu_emu.runtime.devices import (
    can_device_access_peer,
    device_count,
    get_device_capability,
    get_device_name,
    get_device_properties,
    get_soc_version,
    init,
    is_available,
    is_initialized,
)
from npu_emu.runtime.devices import init as _lazy_init
from npu_emu.runtime.random import generator_of as _get_generator
from npu_emu.runtime.random import get_rng_state_offset as _get_rng_state_offset
from npu_emu.runtime.random import set_rng_state_offset as _set_rng_state_offset
from torch_npu.npu._overflow import *
from torch_npu.npu._synchronization import *
from torch_npu.npu.autocast_utils import *
from torch_npu.npu.graphs import *
from torch_npu.npu.memory import *
from torch_npu.npu.npu_config import *
from torch_npu.npu.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_npu.npu.streams import Event, ExternalEvent, ExternalStream, Stream, SyncLaunchStream
from torch_npu.npu.utils import (
    StreamContext,
    _get_device_index,
    current_device,
    current_stream,
    default_stream,
    device,
    device_of,
    is_bf16_supported,
    set_device,
    set_stream,
    stream,
    synchronize,
)


def __getattr__(name: str) -> object:
    if name == "default_generators":
        return _random.default_generators()
    if name == "_initialized":
        return is_initialized()
    raise AttributeError(f"module 'torch_npu.npu' has no attribute {name!r}")
