"""The attention operators: one core, and the arguments of training and of inference translated for it."""
