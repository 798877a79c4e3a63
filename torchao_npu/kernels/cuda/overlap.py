"""Programmatic dependent launch: on Hopper and later, a kernel starts while the one before runs.

Such a kernel must call `wait_for_previous` before it reads or writes memory. Until then it may
only prefetch, which is safe whatever the earlier kernel writes.
"""

import triton
import triton.language as tl


@triton.jit
def wait_for_previous(OVERLAP: tl.constexpr):
    """Waits until the earlier kernel's results are in memory, and lets the next one start."""
    if OVERLAP:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 $0, 0;",
            "=r",
            [],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def prefetch(pointers, wanted):
    """Asks the L2 cache for the lines at `pointers`."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }",
        "=r,l,r",
        [pointers, wanted.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
