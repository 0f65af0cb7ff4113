"""From a user's tensors to a case: which op they are for, and which of them are its outputs."""

from collections.abc import Mapping, Sequence

import numpy as np

from lab import cases, output
from lab.intake import arrays
from lab.intake.formats import Formats, converted, holds_bits
from lab.ops import OPS
from lab.ops.custom.cases import Reference, from_reference
from lab.ops.op import Op
from lab.ops.recipe import OPTIONAL
from lab.verdicts.findings import Tensors
from lab.verdicts.measured import unseen_note
from npu_runner.core.signature import Arguments
from npu_runner.ops.custom import case as custom
from npu_runner.store import Case

BUILT_IN = {name: op for name, op in OPS.items() if op.inputs}


def guess_op(found: Tensors, file: str) -> str | None:
    """The built-in op whose inputs these are; None for outputs alone."""
    name = max(BUILT_IN, key=lambda name: arrays.fit(BUILT_IN[name], found))
    if found.keys() & BUILT_IN[name].inputs:
        return name
    mains = dict.fromkeys(key for op in BUILT_IN.values() for key in op.asked_for({}))
    if found.keys() & {*mains, "output.0", "gradient.0"} and "input.0" not in found:
        return None
    needs = "; ".join(f"{', '.join(op.inputs)} for {name}" for name, op in BUILT_IN.items())
    raise ValueError(
        f"{file} holds {', '.join(found) or 'no tensor'}, but a case needs {needs}; and a run "
        f"needs {' or '.join(mains)}. --rename OLD=NEW renames a tensor, --op NAME says whose "
        "they are, and --op FILE.py:FUNCTION names the reference of any other op"
    )


def placed(found: Tensors, kind: str, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Gives the tensors KIND.N, in order, those of `names` that no tensor has.

    An argument that is no tensor has a number and no file, and no gradient. But every result has
    a file, of which the user may give only some.
    """
    places = {key: key.split(".")[1:] for key in found if key.startswith(f"{kind}.")}
    keys = [key for key, place in places.items() if all(map(str.isdecimal, place))]
    keys.sort(key=lambda key: tuple(map(int, places[key])))
    if kind == "output" or (kind == "gradient" and len(keys) != len(names)):
        return _numbered(found, kind, names)
    pairs = dict(zip(keys, (name for name in names if name not in found), strict=False))
    return {pairs.get(key, key): array for key, array in found.items()}


def _numbered(found: Tensors, kind: str, names: Sequence[str]) -> dict[str, np.ndarray]:
    pairs = {f"{kind}.{n}": name for n, name in enumerate(names) if name and name not in found}
    return {pairs.get(key, key): array for key, array in found.items()}


def built_in_case(
    name: str, op_name: str, found: Tensors, params: Arguments, formats: Formats, source: Arguments
) -> tuple[cases.Recipe, Tensors]:
    """The case, and the outputs that came with it."""
    op, file = BUILT_IN[op_name], source["files"][0]
    # Optional tensors that go by position, such as rotary parts, are given all together or not.
    leading: Sequence[str] = [key for key in op.signature.positional if key in op.signature.tensors]
    numbered = sum(key.startswith("input.") for key in found)
    leading = (
        leading if (numbered or len(found.keys() - set(op.outputs))) >= len(leading) else op.inputs
    )
    found = op.from_files(_placed_outputs(op, placed(found, "input", leading)))
    found = _numbered(found, "cotangent", [row.cotangent for row in op.signature.results.values()])
    results = {key: found.pop(key) for key in op.outputs if key in found}
    if len(found) == len(leading) and not found.keys() & op.signature.tensors:
        pairs = zip(found, leading, strict=True)
        output.note(f"note: {', '.join(f'{old} is taken as {new}' for old, new in pairs)}")
        found = dict(zip(leading, found.values(), strict=True))
    known = op.signature.tensors
    numbers = [key for key, x in found.items() if x.size == 1 and key in op.signature.options]
    if unknown := [key for key in found if key not in (*known, *numbers)]:
        raise ValueError(
            f"{file} has a tensor {unknown[0]!r}; those of {op_name} are {', '.join(known)}. "
            f"Use --rename {unknown[0]}=NAME, or =none to skip; for an op of your own, use "
            "--op FILE.py:FUNCTION"
        )
    if flags := [key for key in op.inputs if params.get(key) is not None]:
        raise ValueError(f"--{flags[0]} does not apply here: it is a tensor of {op_name}")
    if missing := [key for key in op.inputs if key not in found]:
        raise ValueError(
            f"{missing[0]} is missing from {file}, and {op_name} needs it; for an op of your own, "
            "use --op FILE.py:FUNCTION"
        )
    for key in found.keys() - formats.dtypes.keys():
        found[key] = arrays.in_dtype(op, key, found[key], formats.common, cast=True)
    layout = "TND" if found.get("cu_seqlens_q", params.get("cu_seqlens_q")) is not None else "BSND"
    implied: dict[str, object] = {"layout": layout} if "layout" in op.signature.options else {}
    for key, row in op.signature.results.items():
        if row.needs in op.signature.names("hint") and row.needs not in params:
            implied[row.needs] = key in results or not results
            source = source if results else {**source, OPTIONAL: [key]}
    recipe = cases.from_tensors(name, op_name, found, {**implied, **params}, source)
    if not recipe.result_elements:
        raise ValueError(f"the {op.outputs[0]} of {file} would be empty, so nothing can be judged")
    return recipe, results


def custom_case(
    name: str,
    reference: Reference,
    found: Tensors,
    constants: Mapping[str, object],
    formats: Formats,
    source: Arguments,
    rule: Arguments,
) -> tuple[cases.Recipe, Tensors]:
    """As `built_in_case`. `rule` holds the keywords of `from_reference` that set the allowance."""
    free, given = [key for key in reference.parameters if key not in constants], set(found)
    if "dout" in free:
        found = _numbered(found, "cotangent", ["dout"])
    found = placed(placed(found, "input", free), "cotangent", free)
    is_backward = any(key.startswith("cotangent.") for key in given - found.keys())
    results = {key: found.pop(key) for key in list(found) if not reference.takes(key)}
    if missing := reference.missing([*found, *constants]):
        held = f"holds {', '.join([*found, *results]) or 'no tensor'}"
        raise ValueError(
            f"{reference.label} needs {missing[0]}, and {source['files'][0]} {held}; give a "
            f"constant as --set {missing[0]}=VALUE, or a tensor as --rename OLD={missing[0]}"
        )
    inputs = _in_common_dtype(found, formats)
    recipe = from_reference(name, reference, inputs, constants, source, **rule)
    names = list(custom.outputs(recipe.params))
    results = placed(results, "gradient" if is_backward else "output", names)
    if unknown := [key for key in results if key not in names]:
        raise ValueError(
            f"the tensor {unknown[0]!r} is neither an argument of {reference.label} nor one of its "
            f"results ({', '.join(names)}); use --rename {unknown[0]}=NAME, or =none to skip"
        )
    for constant in recipe.params.get(custom.UNSEEN, ()):
        output.note(f"note: {unseen_note(constant)}")
    return recipe, _as_results(results, formats, recipe)


def outputs_of(case: Case, found: Tensors, formats: Formats) -> Tensors:
    """Outputs from elsewhere, under the op's names. A user's op's only result needs no name."""
    op = cases.op_of(case)
    if op.name in BUILT_IN:
        return _placed_outputs(op, found)
    found = placed(placed(found, "output", op.outputs), "gradient", op.outputs)
    return _as_results(custom.named_results(found, op.outputs), formats, case)


def _placed_outputs(op: Op, found: Tensors) -> dict[str, np.ndarray]:
    found = placed(found, "output", list(op.signature.results))
    return _numbered(found, "gradient", [f"d{name}" for name in op.signature.positional])


def _in_common_dtype(found: Tensors, formats: Formats) -> dict[str, np.ndarray]:
    """`--dtype` with no name spares integers, FP8 and scalars such as a scale."""
    changed, dtype = dict(found), formats.common
    if dtype is None:
        return changed
    floats = [name for name, x in found.items() if "float" in x.dtype.name and x.ndim]
    for name in found.keys() - formats.dtypes.keys():
        array = found[name]
        if (name in floats and array.itemsize > 1) or holds_bits(name, array, dtype, bool(floats)):
            changed[name] = converted(name, array, dtype)
    return changed


def _as_results(found: Tensors, formats: Formats, case: Case | cases.Recipe) -> Tensors:
    """Integers are the bits of `--dtype` only where the reference gave floats."""
    wanted, dtype = custom.outputs(case.params), formats.common
    return {
        name: converted(name, array, dtype, cast=False)
        if dtype is not None and "float" in wanted.get(name, "") and name not in formats.dtypes
        else array
        for name, array in found.items()
    }
