"""The dump files of Huawei's example program: writing ours, and taking one from a real card."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from lab import cases, reference
from lab.intake.dumps import read_dump
from lab.verdicts import ascend_rule
from lab.verdicts.findings import Tensors
from npu_runner.core.files import Replacement
from npu_runner.core.signature import Arguments
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.store import Case, Run

BACKEND = "npu-dump"
OUTPUT_PREFIX, REFERENCE_PREFIX, COMPARISON_PREFIX = "fa_npu_out_", "fa_cpu_ref_", "fa_prec_cmp_"
# The program's own reference is float32, and may have been cut to float16.
SAME_INPUTS_RTOL, SAME_INPUTS_SHARE_OF_V = 2.0**-10, 1e-4
_PROGRAM_PARAMS = {"layout", "layout_kv", "causal", "window", "return_lse", "deterministic"}


def write(
    folder: Path, case: Case, inputs: Tensors, got: np.ndarray, wanted: np.ndarray, mask_mode: int
) -> list[Path]:
    """Writes batch 0 of a backend's output and of the reference's, and their comparison."""
    call = AttentionCall(cases.keywords(case, inputs))
    rows = call.but(seqused_q=None).place("out")
    got, wanted = (rows.head(x, 0, slice(None)).swapaxes(0, 1) for x in (got, wanted))
    dtype, report = inputs["q"].dtype, ascend_rule.judge(got, wanted, inputs["q"].dtype)
    header = f"# shape=[1,{','.join(map(str, got.shape))}]  case={case.name}  elems={got.size}\n"
    names = [f"{x}{case.name}.txt" for x in (OUTPUT_PREFIX, REFERENCE_PREFIX, COMPARISON_PREFIX)]
    with (
        Replacement(folder) as files,
        files.open(names[0]) as ours,
        files.open(names[1]) as theirs,
        files.open(names[2]) as both,
    ):
        ours.write(header.encode())
        theirs.write(header.encode())
        both.write(
            f"case={case.name} B={call.batch} N_q={call.heads} N_kv={call.kv_heads} "
            f"S_q={got.shape[1]} S_kv={call.keys.lengths[0]} D={call.head_dim} mask={mask_mode}\n"
            f"maxAbsErr={report.max_abs_error:.8f} meanAbsErr={report.mean_abs_error:.8f} "
            f"maxRelErr={report.max_rel_error:.8f} failElems={report.failing}/{report.elements} "
            f"{'PASS' if report.passed else 'FAIL'}\nidx npu cpu absErr relErr result\n".encode()
        )
        for part in ascend_rule.errors(got, wanted, dtype):
            _write_lines(ours, "%.8f\n", part.got)
            _write_lines(theirs, "%.8f\n", part.expected)
            figures = part.index, part.got, part.expected, part.absolute, part.relative
            results = np.where(part.fails, "FAIL", "PASS")
            _write_lines(both, "%d %.8f %.8f %.8f %.8f %s\n", *figures, results)
    return [folder / name for name in names]


def _write_lines(file: BinaryIO, form: str, *columns: np.ndarray) -> None:
    rows = zip(*(column.tolist() for column in columns), strict=True)
    file.write("".join(form % row for row in rows).encode())


def take(path: Path, recipe: cases.Recipe) -> tuple[cases.Recipe, Run, dict[str, np.ndarray]]:
    """Batch 0 of `recipe`, which is all that a dump holds, and the dump as a run of it."""
    extras = {*recipe.params} - _PROGRAM_PARAMS | {*recipe.tensors} - {*"qkv"}
    if extras or {recipe.params["layout"], recipe.params["layout_kv"]} != {"BNSD"}:
        raise ValueError(
            f"--npu-dump takes only the flags of Huawei's example, which has no "
            f"{', '.join(sorted(extras)) or 'layout but BNSD'}"
        )
    shape = (1, *recipe.tensors["q"].shape[1:3], recipe.tensors["v"].shape[3])
    values = _read(path, shape)
    inputs = {name: array[:1] for name, array in recipe.inputs().items()}
    beside = path.with_name(path.name.replace(OUTPUT_PREFIX, REFERENCE_PREFIX, 1))
    note = f"no {REFERENCE_PREFIX}* file lies beside it, so the inputs could not be checked"
    if beside != path and beside.exists():
        _require_same_inputs(beside, _read(beside, shape), inputs, recipe)
        note = f"the regenerated inputs reproduce {beside.name}"
    params = recipe.params | {"return_lse": False}
    first = cases.from_tensors(recipe.name, "attention", inputs, params, recipe.source)
    device = f"the device that wrote {path.name}"
    run = Run(BACKEND, "ok", device=device, op_called="read from a dump", notes=[note])
    with np.errstate(over="ignore"):
        return first, run, {"out": values.astype(inputs["q"].dtype)}


def _read(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    values = read_dump(path).values
    if values.shape != shape:
        raise ValueError(
            f"{path} has shape {list(values.shape)}, but --N1, --S1 and --D give {list(shape)}; "
            "give the flags that the example program was run with"
        )
    return values


def _require_same_inputs(
    path: Path, theirs: np.ndarray, inputs: Arguments, recipe: cases.Recipe
) -> None:
    """The program's reference knows no window, and gives the mean of v to a row with no key."""
    v = inputs["v"].astype(np.float64)
    causal, window = recipe.params["causal"], recipe.params.get("window")
    # Last, what `--dump` writes, which does know the window.
    for masks in dict.fromkeys([(causal, None), (False, None), (causal, window and tuple(window))]):
        ours = reference.attention(**inputs, layout="BNSD", causal=masks[0], window=masks[1])
        slack = SAME_INPUTS_RTOL * np.abs(ours["out"]) + SAME_INPUTS_SHARE_OF_V * np.abs(v).max()
        differs = ~(np.abs(theirs - ours["out"]) <= slack + 1e-8)
        differs = differs[~np.isneginf(ours["lse"])]
        if differs.sum() <= ascend_rule.FAILING_SHARE * differs.size:
            return
    raise ValueError(
        f"these flags do not reproduce {path}, so the inputs are not the ones that the card saw; "
        "give the --B, --N2, --S2, --mask, --seed and ranges that the example program was run with"
    )
