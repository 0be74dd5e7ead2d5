"""torch_npu wraps these two to log what is read, and some clients put the originals back. Here they never left."""

import os

_orig_getenv = _patched_getenv = os.getenv
_orig_environ_get = _patched_environ_get = os.environ.get
