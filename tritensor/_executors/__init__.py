"""What runs a plan: NumPy, or the Triton kernels on a GPU, in the interpreter, or compiled only."""
