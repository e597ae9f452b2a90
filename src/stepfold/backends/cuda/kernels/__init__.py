"""Functions of tensors with any strides. Sizes are run-time arguments, so a new size seldom means a compile."""
