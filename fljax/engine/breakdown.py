"""One model's test results, class by class and client by client."""

import numpy as np

from fljax.data import Dataset
from fljax.engine.evaluation import Scores
from fljax.engine.federation import Split

Columns = dict[str, np.ndarray]

_RATES = ("recall", "precision", "attack_success")


@np.errstate(invalid="ignore")
def by_class(scores: Scores) -> Columns:
    """The columns of `classes.csv`."""
    samples = np.asarray(scores.by_class["recall"].total)
    rates = {name: np.divide(*scores.by_class[name]) for name in _RATES}
    return {"class": np.arange(len(samples)), "samples": samples, **rates}


@np.errstate(invalid="ignore")
def by_client(
    scores: Scores, dataset: Dataset, split: Split, test_owners: np.ndarray | None
) -> Columns:
    """The columns of `client_accuracy.csv`.

    A client without test samples of its own gets the recall of its training samples' classes.
    """
    count, recall = len(split.sizes), by_class(scores)["recall"][dataset.train.labels]

    def means(owners: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counted = (owners >= 0) & ~np.isnan(values)
        sizes = np.bincount(owners[counted], minlength=count)
        return np.bincount(owners[counted], values[counted], count) / sizes, sizes

    nobody = np.full(len(scores.correct), -1)
    own, tested = means(nobody if test_owners is None else test_owners, np.asarray(scores.correct))
    return {
        "client": np.arange(count),
        "samples": split.sizes,
        "test_samples": tested,
        "accuracy": np.where(tested > 0, own, means(split.owners, recall)[0]),
    }
