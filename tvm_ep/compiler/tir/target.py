"""What the writing of vector code needs to know of its target."""

from typing import Protocol


class VectorTarget(Protocol):
    @property
    def registers(self) -> int: ...

    @property
    def cache_bytes(self) -> int: ...

    @property
    def cache_line_bytes(self) -> int: ...

    @property
    def is_amd(self) -> bool: ...

    @property
    def has_slow_denormals(self) -> bool: ...

    @property
    def can_look_up_bytes(self) -> bool: ...

    def lanes(self, itemsize: int = 4) -> int: ...
