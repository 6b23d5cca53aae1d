"""Small calls that between them reach every pattern and every branch of it."""

import tritensor as tt
from tests.helpers import random_numbers

# name: (the pattern that it must get, the source, the result's dtype)
CASES = {
    "plain": ("rows", random_numbers((40, 256), "float32"), "float32"),
    "reversed": ("rows", random_numbers((40, 256), "uint8")[:, ::-1], "uint8"),
    "reversed_half_vectors": ("rows", random_numbers((40, 100), "bfloat16")[::-1, ::-1], "bfloat16"),
    "reversed_widening": ("rows", random_numbers((3, 40, 64), "uint8")[::-1, :, ::-1], "float32"),
    "reversed_16_byte": ("rows", random_numbers((40, 30), "complex128")[:, ::-1], "complex128"),
    "transpose_1_byte": ("tiles", random_numbers((144, 160), "uint8").T, "uint8"),
    "transpose_2_byte": ("tiles", random_numbers((2, 128, 128), "float16").mT[:, ::-1, ::-1], "float16"),
    "transpose_4_byte": ("tiles", random_numbers((68, 132), "float32").T, "float32"),
    "transpose_16_byte": ("tiles", random_numbers((40, 33), "complex128").T, "complex128"),
    "transpose_odd": ("tiles", random_numbers((67, 131), "int16").T, "int16"),
    "transpose_narrowing": ("tiles", random_numbers((144, 136), "bfloat16").T, "float8_e4m3fn"),
    "transpose_stepped": ("tiles", random_numbers((70, 200), "int32")[:, ::-3].T, "int32"),
    "transpose_merged_axes": ("tiles", random_numbers((5, 6, 7, 9, 10), "float32").transpose(4, 3, 2, 1, 0), "float32"),
    "stepped": ("general", random_numbers((50, 300), "int16")[::2, ::-11], "int16"),
    "stepped_complex": ("general", random_numbers((3000,), "complex64")[::11], "complex128"),
}


def case(name):
    """The source, and a contiguous array of what copying it should give."""
    _, source, dtype = CASES[name]
    return source, tt.copy(source, dtype=dtype, memory_format="contiguous")
