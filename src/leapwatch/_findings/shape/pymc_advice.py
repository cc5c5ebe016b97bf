"""Non-centring in PyMC's words: the user's own declarations, rewritten from their source."""

import ast
import linecache
from collections.abc import Mapping

import numpy as np

from leapwatch._model.sites import Site
from leapwatch._report.phrases import code, listed

_MOST_PRINTED = 30
_PARAMETERS = {
    "Cauchy": ("alpha", "beta"),
    "Laplace": ("mu", "b"),
    "Logistic": ("mu", "s"),
    "LogNormal": ("mu", "sigma"),
    "Normal": ("mu", "sigma"),
    "StudentT": ("nu", "mu", "sigma"),
}
_PRECISIONS = ("tau", "lam")
_SIZES = ("dims", "shape", "size")


def non_centring(
    library: str, sites: Mapping[str, Site], centred: Mapping[str, float | np.ndarray], reparam: str
) -> str:
    """The end of a sentence that says what to non-centre. ``reparam`` is NumPyro's code for it."""
    if library == "bambi":
        return "for a group-specific term, use bmb.Model(..., noncentered=True)."
    lines = [_rewritten(name, sites[name], degree) for name, degree in centred.items()]
    if all(lines):
        places = [place.location for name in centred if (place := sites[name].place)]
        return f"in place of {listed(places)}, write: {code(*map(str, lines))}"
    by_hand = (
        "declare the same distribution with a location of 0 and a scale of 1, and shift and "
        "scale it in a pm.Deterministic"
    )
    return f"{by_hand}. Or, with model = lw.from_pymc(...): {reparam}"


def _rewritten(name: str, site: Site, centred: float | np.ndarray) -> str | None:
    """The statement that declares a site, non-centred. ``None`` unless it is plain to read."""
    found = _declaration(name, site)
    if found is None or np.size(centred) > _MOST_PRINTED:
        return None
    statement, call = found
    assert isinstance(call.func, ast.Attribute)
    pm, own_name = ast.unparse(call.func.value), ast.literal_eval(call.args[0])
    *others, loc_name, scale_name = names = _PARAMETERS[call.func.attr]
    given = dict(zip(names, map(ast.unparse, call.args[1:]), strict=False))
    given |= {str(k.arg): ast.unparse(k.value) for k in call.keywords if k.arg != "initval"}
    if len(call.args) > len(names) + 1 or given.keys() - {*names, *_PRECISIONS, *_SIZES}:
        return None
    precision = next((given[key] for key in _PRECISIONS if key in given), None)
    loc = given.get(loc_name, "0")
    scale = f"({precision}) ** -0.5" if precision else given.get(scale_name, "1")
    sizes = {key: given[key] for key in _SIZES if key in given}
    if not sizes and site.shape:
        sizes = {"shape": str(site.shape)}
    arguments = {key: given[key] for key in others} | {loc_name: "0", scale_name: "1"} | sizes
    if np.any(centred):
        # Gorinova, Moore and Hoffman (2020), ICML: 0 is non-centred, and 1 as it was.
        degrees = np.asarray(centred)
        arguments[loc_name] = f"({loc}) * {pm}.math.constant({degrees.tolist()})"
        arguments[scale_name] = f"({scale}) ** {degrees.tolist()}"
        scale = f"({scale}) ** {(1 - degrees).tolist()}"
    family = "Normal" if site.family == "LogNormal" else site.family
    keywords = ", ".join(f"{key}={text}" for key, text in arguments.items())
    noise = f"{pm}.{family}({own_name + '_offset'!r}, {keywords})"
    if np.any(centred):
        noise += f" - {arguments[loc_name]}"
    value = f"({scale}) * ({noise})"
    value = value if loc == "0" else f"({loc}) + {value}"
    value = f"{pm}.math.exp({value})" if site.family == "LogNormal" else value
    dims = f", dims={given['dims']}" if "dims" in given else ""
    new = f"{pm}.Deterministic({own_name!r}, {value}{dims})"
    # Parsing once more drops the brackets that are not needed.
    return ast.unparse(ast.parse(ast.unparse(statement).replace(ast.unparse(call), new)))


def _declaration(name: str, site: Site) -> tuple[ast.stmt, ast.Call] | None:
    """The statement on a site's line, and the call in it such as ``pm.Normal("name", ...)``."""
    if site.place is None or site.family not in _PARAMETERS:
        return None
    try:
        tree = ast.parse("".join(linecache.getlines(site.place.file)))
    except SyntaxError:
        return None
    for statement in ast.walk(tree):
        if not isinstance(statement, ast.Assign | ast.Expr):
            continue
        if statement.lineno <= site.place.line <= (statement.end_lineno or 0):
            for call in ast.walk(statement):
                match call:
                    case ast.Call(ast.Attribute(attr=site.family), [ast.Constant(own), *rest]) if (
                        own == name.rpartition("::")[2]
                        and not any(isinstance(each, ast.Starred) for each in rest)
                    ):
                        return statement, call
    return None
