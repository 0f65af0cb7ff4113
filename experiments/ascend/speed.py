"""How fast are Ascend's ops on this card, beside the times published for the same shapes?"""

from experiments.ascend import published_times, running
from lab import cases, sweep
from lab.compare import display
from lab.compare.rows import Row
from lab.ops.attention import standard
from lab.ops.router import standard as routing

NAME, TITLE = "ascend_speed", "Ascend: the speed of attention and the router"
METHOD = (
    f"Measured, but for the published columns: the median of {sweep.Settings.repeats} calls after "
    "warm-up, each case checked against the reference. The timer `device` is the profiler's kernel "
    "time, and `wall` is NPU events. `apart` is the 950's metadata op, which the time leaves out, "
    f"or the router's op alone, which it includes. {published_times.SOURCES}"
)
_SHOWN = ("case", "verdict", "time_us", "spread_us", "timer", "tflops", "gb_per_s")
COLUMNS = {
    **{key: display.COLUMNS[key] for key in _SHOWN},
    "apart_us": "apart µs",
    **published_times.COLUMNS,
    "op_called": "op",
}


def recipes() -> list[cases.Recipe]:
    attention = [
        cases.attention(
            row.name,
            *row.sizes,
            published_times.HEAD_DIM,
            dtype=row.dtype,
            causal=row.causal,
            return_lse=False,
        )
        for row in published_times.TIMES
    ]
    routers = [routing.router(tokens, 256, 1, 8) for tokens in (1, 128, 4096)]
    return [*attention, standard.attention("default"), *routers]


def cells(row: Row) -> Row:
    known = next((times for times in published_times.TIMES if times.name == row["case"]), None)
    apart = next(iter((row["parts_us"] or {}).values()), None)
    return {
        "apart_us": apart,
        **{key: getattr(known, key, None) for key in published_times.COLUMNS},
    }


def main(argv: list[str]) -> int:
    return running.main(argv, NAME, TITLE, METHOD, recipes, COLUMNS, cells)
