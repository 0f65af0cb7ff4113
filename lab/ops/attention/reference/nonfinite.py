"""NaN and inf in a head's inputs: the results that they reach, and those that they may leak into.

A matrix product spreads a NaN to every row, as 0 times NaN. So the reference computes with zeros
in their place, and marks as NaN only the rows that see them.
"""

from dataclasses import replace

import numpy as np

from lab.ops.attention.reference.arithmetic import OF_KEYS, OF_QUERIES, Arrays, Keys
from lab.ops.attention.reference.head import Head, Solver


def solve(head: Head, solver: Solver) -> Arrays:
    """`solver`'s result. `leaks.NAME` flags the columns where a kernel's NaN is excused."""
    rows, keys = head.rows, head.keys
    bad_q, bad_dout = (~np.isfinite(x).all(axis=1) for x in (rows.q, rows.dout))
    bad_k, bad_v = ~np.isfinite(keys.k_norms), ~np.isfinite(keys.v_max)
    if not any(flags.any() for flags in (bad_q, bad_dout, bad_k, bad_v)):
        return solver(head)
    q, dout, k, v = (np.nan_to_num(x, posinf=0, neginf=0) for x in (rows.q, rows.dout, *keys[:2]))
    bad_elements = ~np.isfinite(keys.v)
    no_scores, no_out = bad_q.copy(), np.zeros((len(q), v.shape[1]), bool)
    reached_keys, listed = np.zeros((2, len(k)), bool)
    for at, of_keys in head.blocks():
        visible = head.visible(at, of_keys)
        if visible is None:
            visible = np.ones((at.stop - at.start, of_keys.stop - of_keys.start), bool)
        key = head.places(at, of_keys)
        no_scores[at] |= visible[:, bad_k[key]].any(axis=1)
        no_out[at] = visible[:, bad_v[key]] @ bad_elements[key[bad_v[key]]]
        reached = no_scores[at] | no_out[at].any(axis=1) | bad_dout[at]
        reached_keys[key[visible[reached].any(axis=0)]] = listed[key[key >= 0]] = True
    no_out[no_scores] = True
    no_gradient = no_out.any(axis=1) | bad_dout
    finite = replace(head, rows=rows._replace(q=q, dout=dout), keys=Keys.of(k, v))
    result = solver(replace(finite, unjudged=no_out.any(axis=1)))
    lost = {"out": no_out, "lse": no_scores, **dict.fromkeys((*OF_QUERIES, "dsinks"), no_gradient)}
    for name, flags in (lost | dict.fromkeys(OF_KEYS, reached_keys)).items():
        if name in result:
            result[name][flags] = np.nan
    # A kernel multiplies whole tiles, but need not read a key that lies outside every row's range.
    live = rows.n_keys > 0
    span = slice(rows.first_key[live].min(initial=len(k)), rows.end_key[live].max(initial=0))
    read = span if head.terms.indices is None else listed
    result["leaks.lse"] = np.array(bad_k[read].any())
    result["leaks.out"] = bad_elements[read].any(axis=0) | result["leaks.lse"]
    leaks = np.array(result["leaks.out"].any() or no_gradient.any())
    return result | {f"leaks.{name}": leaks for name in (*OF_QUERIES, *OF_KEYS)}
