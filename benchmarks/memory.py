"""Peak memory of a whole process, at one size of input and at ten times that."""

import subprocess
import sys

PROGRAM = """
import resource, sys
import numpy as np
from pipeline import Pipeline

def rows():
    for i in range(int(sys.argv[1])):
        yield {"id": i, "x": np.full(1024, i, np.float32)}

pipe = Pipeline(rows).map(lambda row: {**row, "x": row["x"] * 2}, workers=2).filter(lambda row: row["id"] % 7)
pipe.batch(256).run_sync()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""


def measure() -> dict[str, float]:
    small, large = (
        float(subprocess.check_output([sys.executable, "-c", PROGRAM, str(n)])) for n in (10**5, 10**6)
    )
    return {"MiB at 100,000 rows": small, "MiB at 1,000,000 rows": large, "growth": large / small}
