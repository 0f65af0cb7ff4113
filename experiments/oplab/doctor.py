"""What does `oplab doctor` find on a machine with an NVIDIA GPU?"""

from experiments import tables
from lab import doctor
from lab.commands.doctor import CHECK_COLUMNS, readable

NAME, TITLE = "doctor", "oplab doctor on a GPU machine"


def main() -> int:
    rows = [readable(row) for row in doctor.examine(list(doctor.PLATFORMS), 4096, None, 300)]
    for row in rows:
        if row["status"] == "absent":  # the advice that follows names this machine's paths
            row["problem"] = row["problem"].partition(";")[0]
    tables.write(
        NAME,
        TITLE,
        rows,
        CHECK_COLUMNS | {"status": "status", "software": "versions", "problem": "problem"},
        device=next(row["device"] for row in rows if row["platform"] == "cuda").split(": ")[-1],
        method="Measured: a 4096 × 4096 float32 matmul, by synchronised wall time after five "
        "warm-ups, against NumPy's on the CPU. A CPU's memory is the process's resident size.",
    )
    return int(any(row["status"] == "failed" for row in rows))
