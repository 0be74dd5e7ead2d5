"""Which nodes of a graph become DVM kernels, and how."""
