"""One module for each access pattern in `kernels/`. Its `propose` gives a schedule, or None if it does not apply."""
