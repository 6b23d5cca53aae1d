"""The Triton kernels. Not a stable interface.

`ops` has one kernel for each op, which is given an access pattern. A pattern has the signature

    pattern(block, source, target, geometry, CONFIG, SOURCE, TARGET) -> ((bits, pointers, mask), ...)

It loads one block of the source and returns it in pieces, each beside the addresses of the same
elements in the target. The op then stores there, or loads and compares. Items travel as unsigned
integers of their own size, and only `casts` and `comparison` know what they mean.

A pattern must return zero bits where its mask is off, and pieces whose shapes broadcast together.
"""
