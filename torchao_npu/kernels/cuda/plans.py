"""Which variant of a kernel runs. It is chosen by rule, so nothing is timed on a first call."""

from functools import cache, lru_cache
from typing import NamedTuple

from ...formats import Scheme
from ...layouts import ceil_div
from .kernel import element_of, triton_release
from .launching import Card, Options

_MAX_SPLITS, _LEAST_SPLIT_WIDTH = 8, 1024


class MixingPlan(NamedTuple):
    rows: int
    columns: int
    reads_ahead: bool  # a program's next token, which takes registers
    programs: int
    options: Options


class BandPlan(NamedTuple):
    rows: int
    columns: int
    piece: int  # the token's columns that are multiplied at a time
    step: int  # and its rows
    options: Options


class MatmulPlan(NamedTuple):
    rows: int
    tokens: int
    depth: int  # the columns that one step multiplies
    splits: int  # of the columns, over programs
    prefetch: int  # columns that are fetched while the quantizer runs
    one_dot: bool  # for both nibbles of int4pack
    options: Options
    mx_cores: bool = False  # whether the tensor cores apply the group scales themselves


class Groups(NamedTuple):
    """Of a weight whose group scales are applied to sums, and so not of grouped QQQ."""

    size: int = 0
    element: str | None = None  # of its tokens: "int8", "int4", "mxfp4" or "mxfp8"


def groups_of(scheme: Scheme) -> Groups:
    if scheme.has_exact_sums:
        return Groups()
    return Groups(scheme.weight_grid.group_size or 0, element_of(scheme.token_grid))


def padded_side(side: int) -> int:
    """Triton's tiles are powers of two, and its dots need 16."""
    return max(_power_of_two(side), 16)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@cache
def plan_mixing(rows: int, columns: int, precise: bool, card: Card) -> MixingPlan | None:
    """None if the token and its factors do not fit one program."""
    rows, columns = padded_side(rows), padded_side(columns)
    if max(rows, columns) > (32 if precise else 128):
        return None
    if rows * columns <= 4096:
        registers = 255 if card.capability == 100 else None  # untold, its assembler spills a few
        return MixingPlan(rows, columns, True, 4 * card.processors, Options(4, maxnreg=registers))
    # Only Hopper's and the B200's tensor cores read a factor straight from shared memory.
    reads_ahead = rows * columns < 128 * 128 or card.capability in (90, 100)
    if not reads_ahead and triton_release() < (3, 5):
        return None  # it keeps both factors in registers, which then spill
    # A program has a processor to itself. Untold, the assembler spills to make room for a second.
    return MixingPlan(rows, columns, reads_ahead, card.processors, Options(8, maxnreg=255))


@cache
def plan_bands(rows: int, columns: int, precise: bool) -> BandPlan:
    """The largest tiles that leave every architecture enough registers."""
    # Past 256 columns there are several tiles anyway, and narrow ones waste less at the edge.
    tile, options = padded_side(columns) if columns <= 256 else 128, Options(num_warps=8)
    if precise:
        band, piece, step = (64 if tile <= 128 else 32), 32, 32
    elif tile <= 128:
        band, piece, step = 128, 32, 64
    elif rows <= 128:
        band, piece, step = 128, 16, 64
    else:
        band, piece, step = 64, 64, 64
    height = padded_side(rows)
    return BandPlan(min(band, height), tile, min(piece, tile), min(step, height), options)


@cache
def plan_unmixed(width: int, group: int) -> tuple[int, Options]:
    """The columns that are read at once."""
    block = min(max(padded_side(width), group), 8192)
    return block, Options(num_warps=8 if block > 4096 else 4)


@lru_cache(maxsize=4096)
def plan_matmul(count: int, layout: str, groups: Groups, n: int, k: int, card: Card) -> MatmulPlan:
    if groups.size:
        return _plan_groups(count, groups, n, k, card)
    # Hopper waits for each integer dot, so it wants few of them, and two blocks on a processor.
    hopper = card.capability == 90
    # Large tiles are the most efficient, once there are enough to occupy every processor.
    if count > 64 and ceil_div(count, 128) * ceil_div(n, 128) >= card.processors:
        registers = 128 if hopper and layout != "marlin_qqq_g128" else None
        return MatmulPlan(128, 128, 128, 1, 0, hopper, Options(8, 3, registers))
    tokens, depth = (16, 256) if count <= 16 else (64, 128)
    stages = 4
    if count <= 16 and layout == "marlin_qqq_g128":
        depth, stages = 512, 3  # its loop is bound by instructions, so it takes fewer steps
    splits = _splits(ceil_div(max(count, 1), tokens) * ceil_div(n, 64), k, card)
    return MatmulPlan(64, tokens, depth, splits, 1024, hopper, Options(4, stages))


def _splits(tiles: int, k: int, card: Card) -> int:
    wanted = _power_of_two(ceil_div(card.processors, tiles))
    return max(1, min(wanted, _MAX_SPLITS, k // _LEAST_SPLIT_WIDTH))


def _plan_groups(count: int, groups: Groups, n: int, k: int, card: Card) -> MatmulPlan:
    """Each warp takes some groups of a step, and holds a whole tile of sums. So tiles are small."""
    mx_cores = _has_mx_cores(groups, card)
    if mx_cores:
        rows, tokens, depth, warps = 128, 16 if count <= 16 else 128, 128, 8
    elif count <= 16:
        rows, tokens, depth, warps = 32, 16, max(4 * groups.size, 256), 4
    else:
        rows, tokens, depth, warps = 32, 32, 4 * groups.size, 4
    splits = _splits(ceil_div(max(count, 1), tokens) * ceil_div(n, rows), k, card)
    return MatmulPlan(rows, tokens, depth, splits, 1024, False, Options(warps, 3, 255), mx_cores)


def _has_mx_cores(groups: Groups, card: Card) -> bool:
    """Where Triton has no instruction for a pair of elements, it would widen them to bfloat16."""
    if card.capability // 10 == 10:
        return groups.element in ("mxfp4", "mxfp8")
    return card.capability == 120 and groups.element == "mxfp4" and triton_release() >= (3, 7)


@lru_cache(maxsize=4096)
def plan_experts(
    count: int, experts: int, layout: str, groups: Groups, n: int, card: Card
) -> MatmulPlan:
    """By an expert's mean share of the tokens, since the host never sees the real ones."""
    share = ceil_div(count, experts)
    part_of_card = card._replace(processors=ceil_div(card.processors, experts))
    return plan_matmul(share, layout, groups, n, 0, part_of_card)._replace(prefetch=0)
