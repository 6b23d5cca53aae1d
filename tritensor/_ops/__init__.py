"""The public functions and `Tensor`: they check arguments, then hand plans to an executor."""
