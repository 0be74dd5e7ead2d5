"""The dtypes and reductions that each collective takes."""
