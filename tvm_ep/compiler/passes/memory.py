"""The one memory planner, for activations and for kernels' layer-scope tensors alike.

Sizes are symbolic, so it does not pick addresses. It deals tensors whose lives do not overlap
into shared slots, and at run time each slot is as large as its largest tenant.
"""

import heapq
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tvm_ep.compiler.ir.sizes import Size, never_negative, typical


@dataclass(frozen=True)
class Lifetime:
    owner: Hashable
    bytes: Size
    first: int  # the steps between which it holds a value, both included
    last: int
    is_layer_scope: bool = False


@dataclass(eq=False)
class ArenaSlot:
    is_layer_scope: bool
    tenants: list[Lifetime] = field(default_factory=list)
    sizes: dict[Size, int] = field(default_factory=dict)  # the distinct ones, and typical values

    def cost_of(self, size: Size, usual: int) -> tuple[bool, int, int]:
        """Ranks this slot for a tensor: one that is sure to fit, and then the closest in size."""
        room = max(self.sizes.values())
        is_sure = size in self.sizes or (
            usual <= room and any(never_negative(other - size) for other in self.sizes)
        )
        return not is_sure, max(usual - room, 0), room


def plan_memory(lifetimes: Sequence[Lifetime]) -> list[ArenaSlot]:
    slots: list[ArenaSlot] = []
    free: list[ArenaSlot] = []
    busy: list[tuple[int, int, ArenaSlot]] = []
    for number, life in enumerate(sorted(lifetimes, key=lambda life: life.first)):
        while busy and busy[0][0] < life.first:
            free.append(heapq.heappop(busy)[2])
        usual = typical(life.bytes)
        # The slot that was freed last is the likeliest to be in the cache.
        suitable = [slot for slot in reversed(free) if slot.is_layer_scope == life.is_layer_scope]
        if suitable:
            slot = min(suitable, key=lambda slot: slot.cost_of(life.bytes, usual))
            free.remove(slot)
        else:
            slot = ArenaSlot(life.is_layer_scope)
            slots.append(slot)
        slot.tenants.append(life)
        slot.sizes[life.bytes] = usual
        heapq.heappush(busy, (life.last, number, slot))
    return slots
