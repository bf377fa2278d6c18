"""Writes `tests/byzfl_outputs.json`.

Run `.venv-torch/bin/python -m benchmarks.record_byzfl`.

ByzFL estimates the top eigenvector in CAF and SMEA by one power step from a random start, so its
output is random. For these records that one constant is raised until the estimate converges.
"""

import importlib.metadata
import json
from pathlib import Path

import numpy as np

from benchmarks.rules_peer import BYZFL

module = BYZFL.aggregators
source = Path(module.__file__).read_text()
assert "max_iters=1" in source
exec(source.replace("max_iters=1", "max_iters=3000"), vars(module))

np.random.seed(0)
plain, attacked = np.random.normal(size=(2, 9, 6)).round(3)
attacked[[1, 4]] += 3
inputs = {"plain": plain, "attacked": attacked, "even": attacked[:8] * 2}
rules = {"mda": "MDA", "monna": "MoNNA", "meamed": "Meamed", "caf": "CAF", "smea": "SMEA"}
cases = [
    {"rule": f"{ours}(f={f})", "input": name, "expected": getattr(module, theirs)(f)(x).tolist()}
    for ours, theirs in rules.items()
    for (name, x), f in zip(inputs.items(), (1, 2, 3), strict=True)
]
record = {
    "source": f"ByzFL {importlib.metadata.version('byzfl')}",
    "inputs": {name: x.tolist() for name, x in inputs.items()},
    "cases": cases,
}
(Path(__file__).parents[1] / "tests/byzfl_outputs.json").write_text(json.dumps(record) + "\n")
