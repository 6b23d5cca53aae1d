"""The Triton kernels: one for each task, which is given an access pattern from `patterns`. Not a stable interface."""
