"""The parts of upstream's Triton code generator that decide tiling."""
