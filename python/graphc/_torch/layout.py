"""How a tensor lies in memory. The IR's inputs and outputs are row-major."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .builder import Value
from .sizes import Shape, hint, is_fixed


@dataclass(frozen=True)
class Layout:
    """The view of a tensor that is row-major if any is. Dynamo has guards on the strides."""

    order: tuple[int, ...]
    """The axes, from the greatest stride to the least."""
    repeated: tuple[int, ...]
    """Those with a stride of 0."""

    @staticmethod
    def of(tensor: Any) -> Layout:
        axes = [axis for axis, size in enumerate(tensor.shape) if not is_fixed(size, 1)]
        repeated = [x for x in axes if is_fixed(tensor.stride(x), 0) and hint(tensor.shape[x]) > 1]
        moving = [axis for axis in axes if axis not in repeated]
        places = iter(sorted(moving, key=lambda axis: -hint(tensor.stride(axis))))
        order = (next(places) if axis in moving else axis for axis in range(tensor.dim()))
        return Layout(tuple(order), tuple(repeated))

    def is_plain(self) -> bool:
        return not self.repeated and list(self.order) == sorted(self.order)

    def stored_shape(self, shape: Shape) -> Shape:
        return tuple(1 if axis in self.repeated else shape[axis] for axis in self.order)

    def stored(self, tensor: Any) -> Any:
        """The view of a real tensor."""
        for axis in self.repeated:
            tensor = tensor.narrow(axis, 0, 1)
        return tensor.permute(self.order)

    def restored(self, stored: Value, shape: Shape) -> Value:
        """The tensor that ``stored`` is the view of."""
        return stored.permute([self.order.index(axis) for axis in range(len(shape))]).expand(shape)

    def is_dense(self, tensor: Any) -> bool:
        """Whether the tensor has no gaps, and no element twice."""
        step = 1
        for axis in reversed(self.order):
            size = hint(tensor.shape[axis])
            if size > 1 and hint(tensor.stride(axis)) != step:
                return False
            step *= max(size, 1)
        return True
