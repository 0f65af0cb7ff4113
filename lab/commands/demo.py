"""oplab demo"""

from lab import cases, devices, output
from lab.cases import standard
from lab.commands import options
from lab.commands.run_flags import RunFlags, run_and_compare, store_generated
from lab.compare.display import Display
from npu_runner.store import Store


def _recipes() -> list[cases.Recipe]:
    """Small enough for the interpreters; with an accelerator, also some worth timing."""
    recipes = [
        cases.attention("demo-causal-gqa", 1, 4, 2, 96, 160, 64, causal=True),
        cases.attention(
            "demo-paged-decode", 2, 4, 1, 1, [200, 37], 128, layout_kv="PA_BNBD", dtype="bfloat16"
        ),
        standard.router(8, 64, 1, 8, name="demo-router"),
    ]
    if not all(map(devices.absent, ("cuda", "tpu", "ascend"))):
        recipes += [
            standard.attention("default", name="demo-default"),
            standard.router(4096, 256, 1, 8, name="demo-router-4096"),
        ]
    return recipes


@options.flag_groups
def command(
    *,
    store_path: options.StoreOption = options.DEFAULT_STORE,
    flags: RunFlags,
    as_json: options.Json = False,
) -> int:
    """Store built-in cases, run every backend that this machine has, and compare."""
    flags.check()
    store, display = Store(store_path), Display(as_json)
    names = [store_generated(store, recipe).name for recipe in _recipes()]
    output.note(f"Stored {len(names)} cases in {store.root}; running each backend on them.")
    display.show(run_and_compare(store, names, flags))
    return flags.status(display)
