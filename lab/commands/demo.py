"""oplab demo"""

from lab import devices, ops, output
from lab.commands import options
from lab.commands.run_flags import RunFlags, run_and_compare, store_generated
from lab.compare.display import Display
from npu_runner.store import Store


@options.flag_groups
def command(
    *,
    store_path: options.StoreOption = options.DEFAULT_STORE,
    flags: RunFlags,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> int:
    """Store built-in cases, run every backend that this machine has, and compare."""
    flags.check()
    store, display = Store(store_path), Display(as_json, details=verbose)
    # Small enough for the interpreters; with an accelerator, also some that are worth timing.
    timed = not all(map(devices.absent, ("cuda", "tpu", "ascend")))
    recipes = [recipe for module in ops.parts("standard") for recipe in module.demo(timed)]
    names = [store_generated(store, recipe).name for recipe in recipes]
    output.note(f"Stored {len(names)} cases in {store.root}; running each backend on them.")
    display.show(run_and_compare(store, names, flags))
    return flags.status(display)
