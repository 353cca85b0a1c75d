"""The sizes of a problem, and how they are divided among blocks."""

from typing import NamedTuple

from jax_mma.plan.problem import ceil_div


class Tiling(NamedTuple):
    """How a problem is divided among blocks. The weight lies along a tile's rows."""

    weight_is_a: bool
    rows: int
    tokens: int
    cluster_rows: int = 1
    cluster_tokens: int = 1
    splits: int = 1

    @property
    def cluster_blocks(self) -> int:
        return self.cluster_rows * self.cluster_tokens * self.splits


class Sizes(NamedTuple):
    batch: int
    rows: int
    tokens: int
    depth: int
    weight_matrices: int
    token_matrices: int

    def patch_grid(self, tiling: Tiling) -> tuple[int, int]:
        """How many clusters' patches of tiles cover a matrix, along its rows and its tokens."""
        return (
            ceil_div(self.rows, tiling.rows * tiling.cluster_rows),
            ceil_div(self.tokens, tiling.tokens * tiling.cluster_tokens),
        )

    def patches(self, tiling: Tiling) -> int:
        row_patches, token_patches = self.patch_grid(tiling)
        return self.batch * row_patches * token_patches
