"""`PymcFit`. Making one costs next to nothing: its record is worked out when it is first read."""

import json
import threading
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from leapwatch._pickles import stored
from leapwatch._record.attributes import read_timing
from leapwatch._timing.timing import Timing
from leapwatch._types import Groups, Options

if TYPE_CHECKING:
    from leapwatch._backends.pymc.evaluate import OwnDensity
    from leapwatch._backends.pymc.snapshot import Snapshot
    from leapwatch._model.annotations import Annotations
    from leapwatch._model.translated import Translated
    from leapwatch._record.record import Record

# PyTensor's functions keep their work in themselves, so one thread at a time may call them.
_lock = threading.Lock()


@stored
class PymcFit:
    """A watched call of ``pm.sample`` that PyMC's own sampler or nutpie made."""

    def __init__(
        self,
        snapshot: "Snapshot",
        phases: dict[str, list[Groups]],
        attrs: Options,
        density: "OwnDensity | None" = None,
    ) -> None:
        """``phases`` has each chain's rows. ``density`` gives the gradients, if they lack them."""
        self._snapshot, self._phases, self._attrs = snapshot, phases, attrs
        self._density = density

    @property
    def timing(self) -> Timing:
        """The timing over all chains."""
        return read_timing(self._attrs)[0]

    @property
    def chain_timings(self) -> list[Timing]:
        """The timing of each chain."""
        return read_timing(self._attrs)[1]

    @property
    def stop_reason(self) -> str | None:
        """Why the fit was cut short, or ``None``."""
        return self._attrs.get("stop_reason")

    @property
    def annotations(self) -> "Annotations":
        return self._snapshot.annotations

    def __repr__(self) -> str:
        return f"<watched fit of {list(self._snapshot.starts)} by {self._attrs['sampler']}>"

    def record(self) -> "Record":
        from leapwatch._record.record import Record
        from leapwatch._trace.foreign import in_our_terms
        from leapwatch._trace.nutpie import is_nutpie, nutpie_settings

        attrs = self._attrs | {"parameters": json.dumps(list(self._snapshot.starts))}
        record = Record.of_chains(self._completed(), attrs=attrs)
        if is_nutpie(record):
            record.attrs = nutpie_settings(attrs) | attrs
        if any(self._phases["warmup"]):
            record.warmup = Record.of_chains(self._phases["warmup"], attrs=record.attrs)
        dims, coords, _ = self.annotations
        return in_our_terms(replace(record, dims=dict(dims), coords=dict(coords)))

    def translated(self) -> "Translated":
        """The model in JAX. Raises ``ValueError`` if that is not the one that was sampled."""
        from leapwatch._backends.pymc.agreement import require_agreement
        from leapwatch._backends.pymc.model import PymcModel

        model = PymcModel.confined(self._attrs["model_library"], self._snapshot)
        rows = self.record().block()
        if "gradients" not in rows:
            raise ValueError("no one step of this fit moved all its variables by their gradient.")
        points, gradient = (
            {site: x[:, -1] for site, x in rows[group].items()}
            for group in ("positions", "gradients")
        )
        require_agreement(model, points, rows["stats"]["lp"][:, -1], gradient)
        return model

    def __getstate__(self) -> Options:
        self._completed()
        return {"snapshot": self._snapshot.dumps(), "phases": self._phases, "attrs": self._attrs}

    def __setstate__(self, state: Options) -> None:
        from leapwatch._backends.pymc.snapshot import Snapshot

        PymcFit.__init__(self, Snapshot.loads(state["snapshot"]), state["phases"], state["attrs"])

    def _completed(self) -> list[Groups]:
        """Each chain's draws, with their values in the model's units and their gradients."""
        chains = self._phases["sampling"]
        with _lock, np.errstate(all="ignore"):
            for rows in chains:
                if rows and "draws" not in rows:
                    self._complete(rows)
        return chains

    def _complete(self, rows: Groups) -> None:
        if self._density:
            rows["gradients"] = self._density(rows["positions"])[1]
        if "gradients" in rows:
            flat = np.hstack([g.reshape(len(g), -1) for g in rows["gradients"].values()])
            rows["stats"]["gradient_norm"] = np.linalg.norm(flat, axis=1)
        rows["draws"] = self._snapshot.draws_at(rows["positions"])
        if "gradients" not in rows:
            del rows["positions"]
