"""DVM, the chip's kernel virtual machine: the builder, its IR, and an interpreter that follows a tiling plan.

Importing this package, or `plan`, does not import torch.
"""
