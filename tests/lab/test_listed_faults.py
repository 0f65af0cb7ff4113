"""A short list of faults gives an op both its `blind_to` and its causes."""

import numpy as np
import pytest

from lab.faults import Fault
from lab.ops.op import Op
from lab.verdicts.judges import Selection
from lab.verdicts.selections import Scores
from npu_runner.core.signature import Signature, parameter, tensor

SCAN = Signature(
    "scan",
    inputs=[tensor("x", "T D", differentiable=True), tensor("decay", "T")],
    options=[parameter("gain", "float", 1.0)],
    results=[tensor("out", "T D", cotangent="dout")],
)
PICK = Signature(
    "pick",
    inputs=[tensor("x", "T D"), tensor("offset", "D"), parameter("k", "int")],
    options=[],
    results=[tensor("indices", "T k", "int32", indexes="D")],
)


def scan(x, decay, gain=1.0, *, chunk=0):
    rows = [x[0]]
    for t in range(1, len(x)):
        rows.append(x[t] + rows[-1] * (0 if chunk and t % chunk == 0 else decay[t]))
    return {"out": gain * np.stack(rows)}


def scan_faults(given):
    for chunk in (4, 8):
        what = f"the state is lost every {chunk} tokens"
        yield Fault("state-lost", what, "carry it over", {"chunk": chunk}, "chunk-edge")
    yield Fault(
        "no-decay", "no decay", "apply it", lambda x: {"decay": 1 + 0 * x["decay"]}, "decay"
    )
    yield Fault("gain-ignored", "gain is ignored", "apply it", {"gain": 1.0})


OP = Op(SCAN, scan, faults=scan_faults)


def drawn(**changes):
    rng = np.random.default_rng(0)
    tensors = {"x": rng.normal(size=(12, 16)), "decay": rng.uniform(0.3, 0.8, 12)} | changes
    return {name: x.astype(np.float16) for name, x in tensors.items()} | {"gain": 0.01}


def run(given, **changes):
    wide = {name: np.float64(given[name]) for name in ("x", "decay", "gain")}
    return {"out": scan(**wide | changes)["out"].astype(np.float16)}


@pytest.mark.parametrize(
    ("decay", "blind"),
    [(np.full(12, 0.5), set()), (np.ones(12), {"decay"}), (np.arange(12) % 8 / 9, {"chunk-edge"})],
)
def test_a_pass_names_a_fault_of_which_any_form_could_pass(decay, blind):
    given = drawn(decay=decay)
    verdict = OP.verdict(run(given), OP.call(given))
    assert verdict.passed and {"decay", "chunk-edge"} & set(verdict.blind_to) == blind


@pytest.mark.parametrize(
    ("changes", "causes"),
    [
        ({"chunk": 8}, ["state-lost"]),
        ({"gain": 1.0}, ["gain-ignored"]),
        ({"chunk": 4, "decay": np.ones(12)}, ["state-lost", "no-decay"]),
        ({"chunk": 5}, []),
    ],
)
def test_a_mismatch_gets_the_fewest_faults_that_fit(changes, causes):
    given = drawn()
    found = OP.explain(run(given, **changes), OP.call(given))
    assert [cause.name for cause in found.causes] == causes and not found.alternatives
    assert found.result == ("explained" if causes else "nothing fits")


def test_gradients_do_not_stand_in_the_way_of_a_fault_in_the_results():
    given = drawn(dout=np.ones((12, 16)))
    outputs = {"out": run(given, gain=1.0)["out"], "dx": np.ones_like(given["x"])}
    found = OP.explain(outputs, OP.call(given))
    assert [cause.name for cause in found.causes] == ["gain-ignored"] and "dx" in found.notes[0]


def test_a_selection_has_faults_too():
    def pick(x, offset, k):
        return {"indices": np.argsort(-(x + offset), kind="stable")[:, :k]}

    def faults(given):
        yield Fault(
            "no-offset", "it is ignored", "add it", {"offset": 0 * given["offset"]}, "offset"
        )

    op = Op(PICK, pick, judge=Selection(lambda x, offset, k: Scores(x + offset)), faults=faults)
    x = np.float32(drawn()["x"])
    for offset in (x[0], np.ones_like(x[0])):
        given = {"x": x, "offset": offset, "k": 3}
        outputs, expected = pick(x, 0, 3), op.expect(given, None)
        verdict = op.verdict(outputs, op.call(given, expected))
        causes = [cause.name for cause in op.explain(outputs, op.call(given, expected)).causes]
        assert (verdict.blind_to, causes) == (
            (["offset"], []) if verdict.passed else ([], ["no-offset"])
        )
        assert verdict.passed == (offset == 1).all()
