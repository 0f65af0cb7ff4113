"""`oplab add`: store the cases and outputs in a user's files."""

import contextlib
import dataclasses
import fnmatch
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from lab import cases, output
from lab.backends import user_files
from lab.commands import options
from lab.commands.parameter_flags import ParameterFlags, option
from lab.compare.rows import Row
from lab.intake import arrays, assigning, case_lists, dumps, storing
from lab.intake.formats import Formats, dtype_named
from lab.ops import OPS
from lab.ops.custom.cases import Reference
from lab.ops.recipe import OPTIONAL
from lab.ops.values import Tensor
from lab.verdicts.findings import Tensors
from npu_runner.core.room import require_disk
from npu_runner.ops.custom import CUSTOM_OP
from npu_runner.store import Case, Run, Store

DEFAULT_BACKEND = "imported"


@dataclasses.dataclass
class Target:
    """Where the files go."""

    store_path: options.StoreOption = options.DEFAULT_STORE
    name: Annotated[
        str | None, option(help="The case. Default: the file's or the dump's name.")
    ] = None
    replace: Annotated[
        bool, option("--replace", help="Replace what the store holds under that name.")
    ] = False
    backend: Annotated[
        str | None, option(help=f"Outputs: whose they are. Default: {DEFAULT_BACKEND}.")
    ] = None
    device: Annotated[str, option(help="Outputs: the device that computed them.")] = ""

    def __post_init__(self) -> None:
        self.store = Store(self.store_path)
        if self.backend is not None:
            storing.check_backend_name(self.backend)
        if self.store_path.exists() and not self.store_path.is_dir():
            raise ValueError(f"--store {self.store_path} is a file; name a folder")


@dataclasses.dataclass
class ListFlags:
    only: Annotated[
        list[str] | None, option(help="List: only names like this, as 'TND_*'.", metavar="PATTERN")
    ] = None
    skip_bad: Annotated[
        bool, option("--skip-bad", help="List: store the good rows despite bad ones.")
    ] = False
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="List: seeds the values.")] = (
        case_lists.DEFAULT_SEED
    )
    sharp: Annotated[
        bool, option("--sharp", help="List: values on which every standard fault shows.")
    ] = False

    def takes(self, name: str) -> bool:
        return any(name == x or fnmatch.fnmatchcase(name, x) for x in self.only or ["*"])


@dataclasses.dataclass
class TensorFlags:
    op: Annotated[
        str | None,
        option(
            help=f"Tensors: {', '.join(assigning.BUILT_IN)}; or FILE.py:FUNCTION, the NumPy "
            "reference of your own op. Default: by the tensors' names."
        ),
    ] = None
    constants: Annotated[
        list[str] | None, option("--set", help="Tensors: a constant.", metavar="NAME=VALUE")
    ] = None
    precision: Annotated[
        str | None,
        option(help="Your own op: the dtype that kernels may round to. Default: the inputs'."),
    ] = None
    rtol: options.Rtol = None
    atol: options.Atol = None
    rename: Annotated[
        list[str] | None, option(help="Tensors: read OLD as NEW.", metavar="OLD=NEW")
    ] = None
    dtype: Annotated[
        list[str] | None,
        option(
            help="Tensors: round floats to this dtype, or read raw bits as it.",
            metavar="[NAME=]DTYPE",
        ),
    ] = None
    shape: Annotated[
        list[str] | None, option(help="Tensors: that of a .bin file.", metavar="[NAME=]N,..")
    ] = None
    runner_python: options.RunnerPython = None

    @property
    def rule(self) -> Row:
        precision = self.precision and dtype_named(self.precision).name
        return {"precision": precision, "rtol": self.rtol, "atol": self.atol}


@options.flag_groups
def command(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", show_default=False)],
    which: TensorFlags,
    flags: ParameterFlags,
    target: Target,
    listed: ListFlags,
    as_json: options.Json = False,
) -> int:
    """Store cases and outputs from your own files.

    FILE is a case list (CSV, JSON Lines); tensors (safetensors, npz, npy, pt, bin) under the op's
    argument names, with the parameters as flags; or outputs computed elsewhere (tensors, or the
    text dump of Huawei's example), which become a run of --backend on the case --name.
    """
    params, kinds = flags.given(), {_kind(path) for path in files}
    if len(kinds) > 1:
        raise ValueError(
            f"these files are of different kinds ({', '.join(sorted(kinds))}); add each kind apart"
        )
    of_tensors = {**params, **which.rule, "op": which.op, "set": which.constants}
    of_tensors |= {"dtype": which.dtype, "shape": which.shape}
    if kinds != {"case list"}:
        _refuse_flags({"sharp": listed.sharp or None}, "only a case list has its values drawn")
    if kinds == {"tensors"}:
        rows = _add_tensors(target, files, params, which)
    elif kinds == {"dump"}:
        _refuse_flags(of_tensors, "a dump takes the parameters of its stored case")
        rows = [_add_dump(target, path) for path in files]
    else:
        unfit = {**of_tensors, "name": target.name, "backend": target.backend}
        _refuse_flags(unfit, "the rows of a case list carry their own")
        rows = _add_lists(target, files, listed)
    output.print_rows(rows, [key for key in rows[-1] if key != "bytes"], as_json=as_json)
    return 0


def _refuse_flags(flags: Row, why: str) -> None:
    if given := [key for key, value in flags.items() if value is not None]:
        raise ValueError(f"--{given[0].replace('_', '-')} does not apply here: {why}")


def _kind(path: Path) -> str:
    if arrays.holds_tensors(path):
        return "tensors"
    return "dump" if dumps.is_dump(path) else "case list"


def _row(case: Case | cases.Recipe, tensors: Mapping[str, Tensor], result: str, **run: str) -> Row:
    op = cases.op_of(case)
    main = [key for key in (*op.inputs[:2], *op.outputs[:1]) if key in tensors] or list(tensors)
    shapes = ", ".join(f"{key} {'x'.join(map(str, tensors[key].shape))}" for key in main)
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    row = {"case": case.name, "op": case.op, **run, "tensors": f"{tensors[main[0]].dtype} {shapes}"}
    return row | {"size": output.size(nbytes), "bytes": nbytes, "result": result}


def _write_cases(target: Target, recipes: list[cases.Recipe]) -> list[Row]:
    """Stores all of the cases, or none if one has no room or would replace another."""
    results = [storing.standing(target.store, recipe) for recipe in recipes]
    if "replaced" in results and not target.replace:
        taken = recipes[results.index("replaced")].name
        raise ValueError(
            f"{target.store.root} already has a different case {taken!r}; use another name or "
            "store, or --replace"
        )
    new = [
        recipe
        for recipe, result in zip(recipes, results, strict=True)
        if result != "unchanged" or _judged_otherwise(target.store.read_case(recipe.name), recipe)
    ]
    if new:
        label = new[0].name if len(new) == 1 else f"{new[0].name} and {len(new) - 1} more"
        require_disk(label, target.store.root, sum(recipe.nbytes for recipe in new))
    for recipe in output.track("storing", new):
        recipe.write(target.store)
    return [_row(x, x.tensors, result) for x, result in zip(recipes, results, strict=True)]


def _judged_otherwise(stored: Case, recipe: cases.Recipe) -> bool:
    keys = (OPTIONAL, user_files.REFERENCE_FILES)
    return any(stored.source.get(key) != recipe.source.get(key) for key in keys)


def _add_lists(target: Target, files: list[Path], flags: ListFlags) -> list[Row]:
    recipes: dict[str, cases.Recipe] = {}
    for path in files:
        listed, problems = case_lists.read_rows(path, flags.seed)
        if problems and not (flags.skip_bad and listed):
            advice = f"\nnothing was stored; --skip-bad stores the {len(listed)} good rows"
            raise ValueError(case_lists.summarize(path, problems) + advice * bool(listed))
        if problems:
            output.note(f"skipped:\n{case_lists.summarize(path, problems)}")
        for recipe in (x for x in listed if flags.takes(x.name)):
            first = recipes.setdefault(recipe.name, recipe)
            if not case_lists.is_same(first, recipe):
                raise ValueError(
                    f"{path}, line {recipe.source['line']}: {first.source['file']} gives the name "
                    f"{recipe.name!r} to another case; rename one, or use two stores"
                )
    if not recipes:
        raise ValueError(f"no case's name matches --only {' or '.join(flags.only or ())}")
    for note in dict.fromkeys(note for x in recipes.values() for note in x.source["notes"]):
        output.note(f"note: {note}")
    return _write_cases(target, [x.sharpened() if flags.sharp else x for x in recipes.values()])


def _add_tensors(target: Target, files: list[Path], params: Row, which: TensorFlags) -> list[Row]:
    renames = dict(item.partition("=")[::2] for item in which.rename or ())
    formats = Formats.parse(which.dtype or (), which.shape or (), which.runner_python)
    name, constants = target.name or files[0].stem, options.parse_settings(which.constants or ())
    source: Row = {"kind": "tensors", "files": [path.name for path in files]}
    if which.op is not None and ".py:" in which.op:
        _refuse_flags(params, "give the constants of your own op as --set NAME=VALUE")
        with contextlib.redirect_stdout(sys.stderr):  # what it prints must not spoil --json
            reference = Reference.load(which.op)
            source |= user_files.fingerprint(Path(which.op.rpartition(":")[0]))
            found = arrays.read_tensors(files, renames, formats, CUSTOM_OP)
            recipe, results = assigning.custom_case(
                name, reference, found, constants, formats, source, which.rule
            )
    else:
        _refuse_flags(which.rule, "it is for your own op, with --op FILE.py:FUNCTION")
        if both := params.keys() & constants.keys():
            raise ValueError(f"{min(both)} is given both as a flag and with --set; keep one")
        params, op = {**params, **constants}, which.op and which.op.replace("-", "_")
        if op is not None and op not in assigning.BUILT_IN:
            known = ", ".join(assigning.BUILT_IN)
            raise ValueError(f"--op {which.op} must be one of {known}, or FILE.py:FUNCTION")
        is_run = op is None and target.backend and target.store.has_case(name)
        stored = target.store.read_case(name).op if is_run else None
        found = arrays.read_tensors(files, renames, formats, op or stored)
        if stored == CUSTOM_OP or (op := op or assigning.guess_op(found, str(files[0]))) is None:
            _refuse_flags(params, "outputs take the parameters of their stored case")
            case = _stored_case(target.store, name)
            given = assigning.outputs_of(case, found, formats)
            outputs = storing.checked_outputs(case, target.store.read_inputs(case), given)
            return [_write_run(target, case, outputs, files)]
        recipe, results = assigning.built_in_case(name, op, found, params, formats, source)
    if target.backend is not None and not results:
        raise ValueError(f"--backend names whose outputs these are, but {files[0]} has only inputs")
    outputs = storing.checked_outputs(recipe, recipe.tensors, results) if results else {}
    rows = _write_cases(target, [recipe])
    if outputs:
        rows.append(_write_run(target, target.store.read_case(name), outputs, files))
    return rows


def _stored_case(store: Store, name: str) -> Case:
    if not store.has_case(name):
        raise ValueError(
            f"these are outputs, and {store.root} has no case {name!r} for them; store its inputs "
            "first (oplab add, or oplab attention with the example's flags) and give its --name"
        )
    return store.read_case(name)


def _write_run(target: Target, case: Case, outputs: Tensors, files: list[Path]) -> Row:
    names = ", ".join(path.name for path in files)
    run = Run(
        target.backend or DEFAULT_BACKEND,
        "ok",
        device=target.device,
        op_called=f"computed elsewhere, read from {names}",
        details={"imported": names},
    )
    result = storing.write_run(target.store, case, run, outputs, replace=target.replace)
    return _row(case, outputs, result, backend=run.backend)


def _add_dump(target: Target, path: Path) -> Row:
    dump = dumps.read_dump(path)
    case = _stored_case(target.store, target.name or dump.case or path.stem)
    inputs = target.store.read_inputs(case)
    arguments = case.params | inputs
    if (read := OPS[case.op].from_dump(arguments, dump.values)) is None:
        raise ValueError(f"{path} is a padded output (1, N, S, D), and case {case.name!r} has none")
    answered, given = read
    if answered is arguments:
        return _write_run(target, case, storing.checked_outputs(case, inputs, given), [path])
    source = {"kind": "first sequence", "from": case.name, OPTIONAL: case.source.get(OPTIONAL, [])}
    first = cases.from_tensors(f"{case.name}-seq0", case.op, answered, source=source)
    outputs = storing.checked_outputs(first, first.tensors, given)
    _write_cases(target, [first])
    output.note(f"the dump holds only the first sequence, stored as case {first.name!r}")
    return _write_run(target, target.store.read_case(first.name), outputs, [path])
