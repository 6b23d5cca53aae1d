"""The Triton kernels. Not a stable interface.

`moves` and `reductions` have one kernel for each task, which is given an access pattern. A pattern has the signature

    pattern(block, source, target, tracks, geometry, CONFIG, SOURCE, TARGET) -> ((bits, pointers, mask, tracks), ...)

It loads one block of the source and returns it in pieces, each beside the addresses of the same elements in the target
and their offsets on each track. The kernel then stores there, or loads and compares. Items travel as unsigned integers
of their own size, and a pattern never knows what they mean.

A pattern must return zero bits where its mask is off, but offsets that lie on their tracks even there. Its pieces have
shapes that broadcast together.
"""
