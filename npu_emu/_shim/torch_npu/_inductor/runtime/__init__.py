"""The parts of upstream's Triton runtime that group sizes and launch kernels."""
