"""Outputs of other libraries' rules and attacks, from the file that `FLJAX_VECTORS` names."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close

from fljax import aggregators, attacks

DEFAULT = Path(__file__).parents[2] / "shared/reference/vectors.json"
FILE = Path(os.environ.get("FLJAX_VECTORS", DEFAULT))
ARRAYS = ("weights", "center", "root", "history", "alpha", "beta", "global_model")


@pytest.mark.slow
@pytest.mark.skipif(not FILE.is_file(), reason="set FLJAX_VECTORS to the reference vectors")
def test_every_reference_case(subtests):
    vectors = json.loads(FILE.read_text())
    inputs = {name: np.float32(rows) for name, rows in vectors["inputs"].items()}
    assert vectors["cases"]
    for case in vectors["cases"]:
        settings = dict(case["params"])
        arrays = {name: settings.pop(name) for name in ARRAYS if name in settings}
        arrays |= {"history": inputs[arrays["history"]]} if "history" in arrays else {}
        spelling = f"{case['name']}({', '.join(f'{k}={v!r}' for k, v in settings.items())})"
        family = aggregators if case["kind"] == "aggregator" else attacks
        searched = case["name"] in ("min_max", "min_sum")  # Peers stop their search early.
        with subtests.test(f"{spelling} on {case['input']}"):
            got = family.get(spelling)(inputs[case["input"]], **arrays)
            assert_close(got, case["expected"], 5e-5 if searched else 1e-5)
