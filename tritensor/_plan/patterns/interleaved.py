"""The fastest axis of one side or both has only a few items: the channels of a pixel."""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from tritensor._layout.layout import Ints
from tritensor._plan.schedule import Problem, Schedule, ceil_div, power_of_two
from tritensor._plan.walk import Axis, in_units, merged

# Items that one lane holds in registers.
_MOST_ITEMS = 64


@dataclass(frozen=True)
class Interleaved:
    lanes: int
    pixels: int  # in one lane's group
    channels: int
    pitch: int  # source items from one pixel to the next; 1 where the source is planar
    source_vector: int
    reverse_pixels: bool
    reverse_channels: bool
    packed_target: bool

    @property
    def padded_items(self) -> int:
        return power_of_two(self.channels) * self.pixels


class _Image(NamedTuple):
    pixel: Axis
    channel: Axis
    outer: list[Axis]

    @property
    def packed_source(self) -> bool:
        return abs(self.pixel.source) > 1

    @property
    def packed_target(self) -> bool:
        return self.pixel.target > 1

    def group_start(self, pixels: int) -> int:
        """Source items from a group's first item to the one that it is loaded from."""
        backwards = min(self.channel.source, 0) * (self.channel.size - 1) if self.packed_source else 0
        return min(self.pixel.source, 0) * (pixels - 1) + backwards

    def track_steps(self, problem: Problem) -> tuple[Ints, ...]:
        """From channel to channel, then from pixel to pixel."""
        return problem.indexer.steps((*self.channel.tracks, *self.pixel.tracks))

    def config(self, problem: Problem, pixels: int, source_vector: int) -> Interleaved:
        pixel, channel, _ = self
        lanes = problem.lanes(pixels * channel.size, halved=pixels * channel.size * problem.walk.item_bytes > 32)
        if source_vector == 1:
            # An item that is loaded alone takes a whole register.
            lanes = min(lanes, problem.setting.threads * max(32 // power_of_two(pixels * channel.size), 1))
        reversals = pixel.source < 0, self.packed_source and channel.source < 0
        return Interleaved(
            lanes, pixels, channel.size, abs(pixel.source), source_vector, *reversals, self.packed_target
        )

    def __str__(self) -> str:
        sides = ("packed" if packed else "planar" for packed in (self.packed_source, self.packed_target))
        return f"pixels of {self.channel.size} channels go from {' to '.join(sides)}"


def propose(problem: Problem) -> Schedule | None:
    image = _find_image(problem)
    if image is None:
        return None
    longest = min(problem.vector, _MOST_ITEMS // power_of_two(image.channel.size))
    # Unaligned items are loaded one by one, and in longer groups a warp's loads would spread over too many lines.
    by_item = min(longest, 8)
    return (
        _aligned(problem, image, longest, longest)
        or _aligned(problem, image, min(longest, 4), min(longest, 4))
        or _aligned(problem, image, by_item, 1)
        or _ragged(problem, image, by_item)
        or _aligned(problem, image, min(longest, 4), 1)
    )


def propose_by_pixel(problem: Problem) -> Schedule | None:
    """For rows too short, or channel counts too even, to be brought to a vector boundary."""
    image = _find_image(problem)
    return image and _aligned(problem, image, 1, 1)


def propose_symmetric(problem: Problem) -> Schedule | None:
    """Only where both sides are the same aligned groups of pixels, so that the two can change places."""
    image = _find_image(problem)
    if image is None or not image.packed_target:
        return None
    longest = min(problem.vector, _MOST_ITEMS // power_of_two(image.channel.size))
    return next(filter(None, (_aligned(problem, image, n, n) for n in (longest, min(longest, 4), 1))), None)


def _aligned(problem: Problem, image: _Image, pixels: int, read: int) -> Schedule | None:
    walk, (pixel, channel, outer) = problem.walk, image
    source = walk.source.moved(image.group_start(pixels))
    if not (
        walk.target.fits(pixels, (pixel.size, *(axis.target for axis in outer + [channel] * (not image.packed_target))))
        and source.fits(read, (axis.source for axis in outer + [channel] * (not image.packed_source)))
        and (read == 1 or abs(pixel.source) in (1, channel.size))
    ):
        return None
    groups = pixel.stepped(pixels, pixel.size // pixels)
    count, config = walk.items // (pixels * channel.size), image.config(problem, pixels, read)
    return Schedule(
        pattern="interleaved",
        reason=str(image),
        config=config,
        geometry=(
            count,
            problem.indexer.locator(merged(in_units([groups, *outer], read, pixels))),
            (channel.source // read, channel.target // pixels),
            *image.track_steps(problem),
        ),
        blocks=ceil_div(count, config.lanes),
        source=source,
        target=walk.target,
        vectors=(read, pixels),
        origins=walk.origins,
    )


def _ragged(problem: Problem, image: _Image, pixels: int) -> Schedule | None:
    walk, (pixel, channel, outer) = problem.walk, image
    groups = (pixel.size - (pixels - 1)) // pixels
    leftover = (pixel.size - groups * pixels) * channel.size
    # Skipping whole pixels reaches every alignment only if the target's pixel pitch is odd.
    if leftover > groups or gcd(pixel.target, pixels) > 1:
        return None
    count, config = groups * walk.items // (pixel.size * channel.size), image.config(problem, pixels, 1)
    skip = walk.target.phase // walk.target.element.size
    return Schedule(
        pattern="ragged_interleaved",
        reason=f"{image}, in rows of {pixel.size} that do not keep to vector boundaries",
        config=config,
        geometry=(
            count,
            problem.indexer.divisor(groups),
            (leftover, skip, image.group_start(pixels), pow(pixel.target, -1, pixels)),
            problem.indexer.locator(outer),
            (channel.source, channel.target),
            *image.track_steps(problem),
        ),
        blocks=ceil_div(count, config.lanes),
        source=walk.source,
        target=walk.target.moved(-skip),
        vectors=(1, pixels),
        origins=walk.origins,
    )


def _find_image(problem: Problem) -> _Image | None:
    first, *rest = problem.walk.axes
    # Each channel count is a compilation of its own, which pays beyond 8 only for large arrays.
    most_channels = 15 if problem.large else 8
    if first.target != 1 or problem.vector == 1:
        return None
    if rest and first.size <= most_channels and rest[0].size > 8 and rest[0].target == first.size:
        pixel, *outer = rest
        planar_source = abs(pixel.source) == 1
        packed_source = abs(first.source) == 1 and first.size <= abs(pixel.source) <= 8
        return _Image(pixel, first, outer) if planar_source or packed_source else None
    if 1 < abs(first.source) <= most_channels and first.size > 8:
        # With no channel axis this is a short step, as in x[..., ::2].
        channel = next((axis for axis in rest if abs(axis.source) == 1), first.stepped(0, 1))
        if channel.size <= abs(first.source):
            return _Image(first, channel, [axis for axis in rest if axis is not channel])
    return None
