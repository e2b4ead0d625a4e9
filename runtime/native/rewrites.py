"""The rewrites that make a chip's program quick on the host. None changes a bit of any result.

They run after all the passes, so estimates and reports never see them, and what they give need not obey the
chip's rules. Each checks its own conditions, so compiled and hand-written kernels are treated alike.
`disable_passes` takes their names.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator

from xpujax.runtime.ir.isa import Block, Kernel
from xpujax.runtime.ir.isa_text import kernel_text
from xpujax.runtime.ir.program import Program
from xpujax.runtime.native.forwarding import forward
from xpujax.runtime.native.host import Host
from xpujax.runtime.native.pieces import read_pieces_in_place
from xpujax.runtime.native.reshaping import reshape
from xpujax.runtime.native.small_loops import merge_small_loops
from xpujax.runtime.native.summing_loops import rearrange_sums
from xpujax.runtime.sanitize.bounds import guarded

# These run only when a kernel is translated, so code that is found in a cache costs none of them.
_OF_KERNELS: dict[str, Callable[[Kernel], Block]] = {
    "host-forwarding": forward,
    "host-pieces": read_pieces_in_place,
    "host-summing-loops": lambda kernel: rearrange_sums(kernel.body),
    "host-reshaping": lambda kernel: reshape(kernel.body),
}
_SMALL_LOOPS = "host-small-loops"  # rewrites the program, from the bodies that the others give

HOST_REWRITES = (*_OF_KERNELS, _SMALL_LOOPS)

_bodies: weakref.WeakKeyDictionary[Kernel, dict[Host, Block]] = weakref.WeakKeyDictionary()


def _stages(kernel: Kernel, host: Host) -> Iterator[tuple[str, Kernel]]:
    kernel = guarded(kernel)
    for name, rewrite in _OF_KERNELS.items():
        # Messages read and write a kernel's buffers where no instruction shows it.
        if name not in host.disabled_rewrites and not (kernel.peers and name != "host-reshaping"):
            kernel = dataclasses.replace(kernel, body=rewrite(kernel))
            yield name, kernel


def rewritten_body(kernel: Kernel, host: Host) -> Block:
    """What the translator is given: the kernel's body with its bounds checks, after each rewrite."""
    known = _bodies.setdefault(kernel, {})
    if host not in known:
        known[host] = [guarded(kernel), *(after for _, after in _stages(kernel, host))][-1].body
    return known[host]


def rewritten_program(program: Program, host: Host) -> Program:
    """For a run whose launches nobody watches. It is `program` itself if nothing changes."""
    if _SMALL_LOOPS in host.disabled_rewrites:
        return program
    merged, loops = merge_small_loops(program, lambda kernel: rewritten_body(kernel, host))
    _bodies.update({kernel: {host: kernel.body} for kernel in loops})  # made of rewritten bodies already
    return merged


def rewrite_texts(program: Program, host: Host) -> dict[str, str]:
    """For a dump: the kernels as each rewrite leaves them, and for the last the loops that it merged."""
    texts: dict[str, list[str]] = {name: [] for name in HOST_REWRITES if name not in host.disabled_rewrites}
    names = {launch.kernel: launch.name for launch in program.launches}
    for kernel, title in names.items():
        for name, after in _stages(kernel, host):
            texts[name].append(kernel_text(after, title))
    for launch in rewritten_program(program, host).launches:
        if launch.kernel not in names:
            texts[_SMALL_LOOPS].append(kernel_text(launch.kernel, launch.name))
    return {name: "\n\n".join(kernels) for name, kernels in texts.items()}
