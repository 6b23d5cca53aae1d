"""The Triton kernels. Not a stable interface.

An op (`copy`, `equal`) is a kernel that is given an access pattern. A pattern has the signature

    pattern(block, source, target, geometry, CONFIG, SOURCE) -> ((bits, pointers, mask), ...)

It loads one block of the source and returns it in pieces, each beside the addresses of the same
elements in the target. The op then stores there, or loads and compares. Items travel as unsigned
integers of their own size, and only `casts` and `comparison` know what they mean.
"""
