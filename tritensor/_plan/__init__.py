"""The planner: from two layouts to the simplest walk over both, and the kernel that suits it.

Pure functions on the standard library alone, so every executor gets the same plan.
"""
