"""Each head's results, gathered into the tensors of the whole call."""

import numpy as np

from lab.ops.attention.reference import layouts, width
from lab.ops.attention.reference.arithmetic import OF_KEYS, Arrays
from lab.ops.attention.reference.problem import Problem
from lab.ops.attention.reference.terms import BiasGradient


class Results:
    """Heads may be added from several threads, since each writes only its own part."""

    def __init__(self, problem: Problem) -> None:
        p = self._problem = problem
        rows = {
            "BSND": (p.batch, p.length, p.heads),
            "BNSD": (p.batch, p.heads, p.length),
            "TND": (p.length, p.heads),
        }
        self._places = {"out": p.outs, "lse": p.lses}
        self._values = {
            "out": np.zeros((*rows[p.outs.layout], layouts.head_dim(p.v, p.keys.layout))),
            "lse": np.full((*rows[p.lses.layout], 1), -np.inf),
        }
        if p.wants_gradients:
            caches = {"dkv": p.k, "dk_rope": p.k_rope} if p.latent else {"dk": p.k, "dv": p.v}
            for name, x in ({"dq": p.q, "dq_rope": p.q_rope} | caches).items():
                if x is not None:
                    self._places[name] = p.keys if name in caches else p.queries
                    self._values[name] = np.zeros(np.shape(x))
        self._allowances = {name: np.zeros(x.shape[:-1]) for name, x in self._values.items()}
        self._wide = {name: np.zeros(x.shape[:-1], bool) for name, x in self._values.items()}
        self._leaks = {name: np.zeros(x.shape, bool) for name, x in self._values.items()}
        self._dsinks, self._dsinks_variance = np.zeros((2, p.batch, p.heads))
        has_dbias = p.wants_gradients and p.bias is not None
        self.dbias = BiasGradient(np.shape(p.bias)) if has_dbias else None  # type: ignore[arg-type]

    def add(self, sequence: int, heads: slice, chosen: np.ndarray, solved: Arrays) -> None:
        """`solved` is for `Problem.head` of the same arguments."""
        group = self._problem.group
        complete = len(chosen) == self._problem.queries.lengths[sequence]
        kv_head = slice(heads.start // group, heads.stop // group)
        for name, place in self._places.items():
            of_keys = name in OF_KEYS
            values, allowances, wide, leaks = (
                place.head(each[name], sequence, kv_head if of_keys else heads)
                for each in (self._values, self._allowances, self._wide, self._leaks)
            )
            rows = np.arange(len(values)) if of_keys else chosen
            shape = len(rows), values.shape[1]
            values[rows], allowances[:] = solved[name].reshape(*shape, values.shape[2]), np.inf
            if complete or not of_keys:  # a key's gradient needs every query
                allowances[rows] = solved[f"allowance.{name}"].reshape(shape)
                if f"wide.{name}" in solved:
                    wide[rows] = solved[f"wide.{name}"].reshape(shape)
            if f"leaks.{name}" in solved:
                leaks[:] = solved[f"leaks.{name}"]
        if self._problem.wants_gradients:
            self._dsinks[sequence, heads] = solved["dsinks"].reshape(-1, group).sum(0)
            variance = (solved["allowance.dsinks"] ** 2).reshape(-1, group).sum(0)
            self._dsinks_variance[sequence, heads] = variance if complete else np.inf

    def finish(self, sampled: bool) -> Arrays:
        values, allowances, wide, leaks = self._values, self._allowances, self._wide, self._leaks
        values["lse"], leaks["lse"] = values["lse"][..., 0], leaks["lse"][..., 0]
        for each in (values, allowances, leaks) if self._problem.lses.layout == "TND" else ():
            each["lse"] = each["lse"].T.copy()
        if self._problem.wants_gradients and self._problem.sinks is not None:
            values["dsinks"] = self._dsinks.sum(0)
            allowances["dsinks"] = np.sqrt(self._dsinks_variance.sum(0))
        if self.dbias is not None:
            values["dbias"], allowances["dbias"] = self.dbias.finish(complete=not sampled)
        for name in ("dsinks", "dbias"):  # sums over heads or sequences
            if name in values and leaks["dq"].any():
                values[name][...] = np.nan
            elif name in values and wide["dq"].any():
                size = np.abs(values[name])
                wide[name] = width.too_wide(size, allowances[name], float(size.mean()))
        values |= {f"wide.{name}": flags for name, flags in wide.items() if flags.any()}
        values |= {f"leaks.{name}": flags for name, flags in leaks.items() if flags.any()}
        return values | {f"allowance.{name}": x for name, x in allowances.items()}
