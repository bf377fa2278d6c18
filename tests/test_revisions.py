"""A built-in method cannot change its results without a new revision."""

import json

import numpy as np
import pytest
import revisions

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("field", "value"), revisions.CASES)
def test_a_method_computes_what_its_revision_did(field, value):
    pinned = json.loads(revisions.FILE.read_text()).get(revisions.key(field, value))
    assert pinned, "This revision is new: run tests/revisions.py."
    np.testing.assert_allclose(
        revisions.measure(field, value),
        pinned,
        atol=1e-3 * pinned[0],
        err_msg="Its results changed. Raise its `revision`, and run tests/revisions.py.",
    )
