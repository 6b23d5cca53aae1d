"""Small calls that between them reach every pattern and every branch of it."""

import numpy as np

import tritensor as tt
from tests import references
from tests.helpers import random_numbers


def _chw(images):
    return images.transpose(0, 3, 1, 2)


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
    "broadcast_along_rows": ("rows", np.broadcast_to(random_numbers((70, 1), "bfloat16"), (70, 64)), "bfloat16"),
    "odd_rows_1_byte": ("shifted", random_numbers((9, 1333), "uint8")[::-1, ::-1], "uint8"),
    "odd_rows_2_byte": ("shifted", random_numbers((30, 197), "bfloat16")[:, ::-1], "bfloat16"),
    "crop": ("shifted", random_numbers((3, 20, 301), "uint8")[:, 1:, 5:258], "uint8"),
    "crop_4_byte": ("shifted", random_numbers((100, 20), "float32")[:, 1:14], "float32"),
    "crop_widening": ("shifted", random_numbers((20, 301), "uint8")[:, 298:3:-1], "float16"),
    "crop_narrowing": ("shifted", random_numbers((20, 301), "float16")[:, 3:], "int8"),
    "broadcast_along_odd_rows": ("shifted", np.broadcast_to(random_numbers((30, 1), "int16"), (30, 197)), "int16"),
    "bgr_hwc_to_rgb_chw": ("interleaved", _chw(random_numbers((2, 24, 40, 3), "uint8"))[:, ::-1], "float16"),
    "chw_to_hwc": ("interleaved", random_numbers((2, 3, 1200), "float32").mT, "float32"),
    "hwc_mirrored": ("interleaved", random_numbers((20, 160, 3), "uint8")[:, ::-1], "uint8"),
    "bgr_to_rgb": ("interleaved", random_numbers((20, 160, 3), "uint8")[..., ::-1], "uint8"),
    "pixel_shuffle": ("interleaved", random_numbers((6, 2, 2, 9, 48), "float16").transpose(0, 3, 1, 4, 2), "float16"),
    "hwc_crop_mirrored": ("interleaved", _chw(random_numbers((2, 20, 91, 3), "uint8"))[..., 66:2:-1], "float32"),
    "rgba_to_rgb_chw": ("interleaved", _chw(random_numbers((1, 30, 64, 4), "uint8"))[:, :3], "uint8"),
    "seven_channels": ("interleaved", random_numbers((2, 7, 400), "int16").mT[:, ::-1], "int16"),
    "short_step": ("interleaved", random_numbers((30, 256), "int16")[:, ::-2], "int16"),
    "short_odd_image": ("interleaved", random_numbers((50, 2, 21), "uint8").mT[::-1], "uint8"),
    "odd_hwc_to_chw": ("shifted_interleaved", _chw(random_numbers((2, 31, 33, 3), "uint8"))[:, ::-1], "float16"),
    "odd_chw_to_hwc": ("shifted_interleaved", random_numbers((3, 3, 1001), "float16").mT, "float16"),
    "odd_hwc_mirrored": ("shifted_interleaved", random_numbers((7, 501, 3), "uint8")[:, ::-1], "uint8"),
    "7x7_transposes": ("spans", random_numbers((200, 7, 7), "float16").mT[:, ::-1], "float16"),
    "short_rows_reversed": ("spans", random_numbers((3, 176, 29), "uint8")[::-1, :, ::-1], "float32"),
    "short_runs": ("spans", random_numbers((4, 5, 8, 6, 7), "uint8").transpose(3, 0, 2, 1, 4), "float16"),
    "rotated_hwc": ("spans", random_numbers((45, 37, 3), "uint8").transpose(1, 0, 2)[::-1], "uint8"),
    "short_stepped_rows": ("spans", random_numbers((50, 30), "complex128")[::2, ::-11], "complex64"),
    "stepped": ("general", random_numbers((5, 9000), "int16")[::2, ::-11], "int16"),
    "stepped_complex": ("general", random_numbers((3000,), "complex64")[::11], "complex128"),
}
ONE_OF_EACH_PATTERN = list({pattern: name for name, (pattern, *_) in reversed(CASES.items())}.values())

# Planes so long that, in a large call with per-channel terms or samples, `rows` cuts them into slabs.
LONG_PLANES = {
    "forwards": (random_numbers((2, 2, 8404), "float32")[:, ::-1], "float32"),
    "mirrored": (random_numbers((2, 2, 141, 240), "uint8")[:, ::-1, 1:, ::-1], "float16"),
    "broadcast": (np.broadcast_to(random_numbers((2, 2, 131, 1), "float32")[:, ::-1], (2, 2, 131, 64)), "float32"),
    "16_byte": (random_numbers((2, 2, 1100), "complex128")[..., ::-1], "complex128"),
}

# The pattern that `flip_` must get: a shape, a dtype and dims.
SWAPS = {
    "rows": ((6, 1024), "bfloat16", [1]),
    "interleaved": ((5, 320, 3), "uint8", [1]),
    "general": ((7, 9, 131), "int16", [0, 1, 2]),
}


def on_path(path, source):
    """The same view of a copy of the source's buffer."""
    base = source.base if source.base is not None else source
    layout = tt.wrap(source)
    offset = (source.ctypes.data - base.ctypes.data) // source.itemsize
    return path.wrap(base).as_strided(layout.shape, layout.stride(), offset)


def case(name):
    """The source, and a contiguous array of what copying it should give."""
    _, source, dtype = CASES[name]
    return source, references.fused(source, [], dtype).copy(order="C")
