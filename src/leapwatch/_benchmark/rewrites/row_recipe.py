"""Code that cuts a model's arguments down to their distinct rows."""

import numpy as np

from leapwatch._benchmark.rewrites.fewer_rows import LEAST_SAVING, KeptRows, number_rows
from leapwatch._inspection.target import Target
from leapwatch._model.arguments import named_arguments, numeric_arguments
from leapwatch._report.phrases import code

_OWN_NAMES = {"_", "np", "first", "counts", "cell", "means", "sds"}
_TOLERANCE = 1e-4


def recipe_for(target: Target, name: str, kept: KeptRows, position: np.ndarray) -> str:
    """Empty unless the model, as it stands, gives the same density from those arguments."""
    observed = kept.observed
    arguments = numeric_arguments(target.model, target.args, target.kwargs)
    by_row = {label: x for label, x in arguments.items() if x.shape[:1] == observed.shape}
    is_plain = all(label.isidentifier() and x.ndim <= 2 for label, x in by_row.items())
    outcome = next((label for label, x in by_row.items() if kept.is_observed(x)), None)
    if not (is_plain and outcome) or _OWN_NAMES & by_row.keys():
        return ""
    keys = [label for label in by_row if kept.values is None or label != outcome]
    columns = [column for label in keys for column in by_row[label].reshape(len(observed), -1).T]
    # The code goes by every argument, and so also by one that the site does not use.
    if not columns or number_rows(columns, LEAST_SAVING) is None:
        return ""
    cut = {label: x[kept.rows] for label, x in by_row.items()}
    if kept.values is not None:
        cut[outcome] = kept.values
    if not _keeps_the_density(target, cut, name, kept, position):
        return ""
    return _by_count(keys) if kept.values is None else _by_moments(keys, outcome)


def _keeps_the_density(
    target: Target, cut: dict[str, np.ndarray], name: str, kept: KeptRows, position: np.ndarray
) -> bool:
    """It does not if the model standardises its data, or has some of them from elsewhere."""
    positional = named_arguments(target.model, target.args, {})
    given = {id(value): label for label, value in positional.items() if label in cut}
    args = tuple(cut[given[id(each)]] if id(each) in given else each for each in target.args)
    kwargs = {label: cut.get(label, each) for label, each in target.kwargs.items()}
    try:
        after = Target(target.model, args, kwargs).states(position)
    # The model may fix the number of rows.
    except (AssertionError, IndexError, TypeError, ValueError):
        return False

    def agrees(site: str, before: np.ndarray) -> bool:
        terms = np.asarray(after[site].log_prob, float)
        if site == name and terms.shape == kept.weights.shape:
            terms = terms * kept.weights
            # Group by group, since errors in a sum can cancel.
            terms = np.bincount(kept.groups[kept.rows], terms)
            before = np.bincount(kept.groups, before)
        return terms.shape == before.shape and np.allclose(terms, before, _TOLERANCE, _TOLERANCE)

    states = target.states(position)
    return all(agrees(site, np.asarray(state.log_prob)) for site, state in states.items())


def _by_count(keys: list[str]) -> str:
    distinct = f"_, first, counts = {_unique(keys, 'counts')}"
    return code("import numpy as np", distinct, _first_rows(keys))


def _by_moments(keys: list[str], outcome: str) -> str:
    return code(
        "import numpy as np",
        f"_, first, cell = {_unique(keys, 'inverse')}",
        f"means = np.bincount(cell, {outcome}) / np.bincount(cell)",
        f"sds = np.sqrt(np.bincount(cell, ({outcome} - means[cell]) ** 2) / np.bincount(cell))",
        "first, counts = np.tile(first, 2), np.tile(np.bincount(cell) / 2, 2)",
        _first_rows(keys),
        f"{outcome} = np.concatenate([means - sds, means + sds])",
    )


def _unique(keys: list[str], extra: str) -> str:
    rows = f"np.column_stack([{', '.join(keys)}])"
    return f"np.unique({rows}, axis=0, return_index=True, return_{extra}=True)"


def _first_rows(keys: list[str]) -> str:
    return f"{', '.join(keys)} = {', '.join(f'{label}[first]' for label in keys)}"
