"""How a reference sees a jagged tensor: as the list of its components."""

from collections.abc import Iterable

from torch import Tensor


class Components(list[Tensor]):
    """The components of a jagged tensor. Dims are counted as on the jagged tensor, where 0 is the batch.

    Args:
        tensors: One dense tensor for each sequence. They differ in size only in the ragged dim.
        ragged_dim: The jagged tensor's ragged dim. In a component, that is dim `ragged_dim - 1`.

    Example:
        >>> Components([torch.ones(2, 4), torch.ones(3, 4)]).lengths
        [2, 3]
    """

    def __init__(self, tensors: Iterable[Tensor], ragged_dim: int = 1) -> None:
        super().__init__(tensors)
        self.ragged_dim = ragged_dim

    @property
    def ndim(self) -> int:
        return self[0].dim() + 1

    @property
    def lengths(self) -> list[int]:
        return [component.shape[self.ragged_dim - 1] for component in self]

    def wrap(self, dim: int, *, extra: int = 0) -> int:
        """A dim in its non-negative spelling. `extra` counts the dims that the op adds."""
        ndim = self.ndim + extra
        if not -ndim <= dim < ndim:
            raise IndexError(f"dim {dim} is out of range for {ndim} dims")
        return dim % ndim

    def inner(self, dim: int, *, extra: int = 0) -> int:
        """The components' own name for a dim."""
        if self.wrap(dim, extra=extra) == 0:
            raise ValueError("the components have no batch dim")
        return self.wrap(dim, extra=extra) - 1

    def like(self, tensors: Iterable[Tensor]) -> "Components":
        return Components(tensors, self.ragged_dim)
