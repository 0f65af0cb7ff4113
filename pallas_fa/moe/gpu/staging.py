"""Storing an epilogue's matrices by way of SMEM and TMA, transposed if need be."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.experimental import pallas as pl

from pallas_fa._gpu import smem, tma
from pallas_fa._gpu.barriers import sync_warpgroup
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import warp_index
from pallas_fa._gpu.registers import downcast
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Index, Ref


class Store(NamedTuple):
    """A matrix, and the 64 columns of a slice that it goes to."""

    region: Slice
    column: Index
    matrix: jax.Array


@dataclasses.dataclass(frozen=True)
class Staging:
    """A warpgroup's `slots` stages of a tile buffer, from `first`. Each holds one `Store`.

    After `begin`, batches 0, 1, ... of equally many stores take the slots in rotation.
    """

    buffer: Ref
    first: Index
    slots: int  # enough for two batches
    transposed: bool
    warp: Index = dataclasses.field(default_factory=warp_index)

    def begin(self) -> None:
        """Waits until earlier stores have left SMEM. Also a warpgroup's last call."""
        tma.store_wait()
        sync_warpgroup()

    def send(self, batch: int, stores: Sequence[Store]) -> None:
        batches = self.slots // len(stores)
        first = self.first + batch % batches * len(stores)
        tiles = [Tile(self.buffer, first + n, *self.buffer.shape[1:]) for n in range(len(stores))]
        for tile, (_, _, matrix) in zip(tiles, stores, strict=True):
            matrix = matrix if matrix.dtype == tile.dtype else downcast(matrix, tile.dtype)
            smem.store_tile(tile.T if self.transposed else tile, matrix)
        tma.store_wait((batches - 2) * len(stores))  # which frees the next batch's slots
        sync_warpgroup(for_async=True)

        @pl.when(self.warp == 0)
        def start_stores() -> None:
            for tile, (region, column, _) in zip(tiles, stores, strict=True):
                tma.store(region, tile, column)
