"""DVM kernels on the device: the decorator, the kernel classes, the checks of a call, and its launch."""
