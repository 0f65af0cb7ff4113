"""Runs an op on each device's shard, whatever the type of the mesh's axes.

An op names the logical axes of its arrays and gives a function of one shard (`Op`). Its public
function wraps its derivative rule in `over_explicit_axes`, and each launch in `over_auto_axes`.
"""

from pallas_fa.sharding.automatic import over_auto_axes
from pallas_fa.sharding.explicit import over_explicit_axes
from pallas_fa.sharding.splits import WHOLE, Op, Split, whole

__all__ = ["WHOLE", "Op", "Split", "over_auto_axes", "over_explicit_axes", "whole"]
