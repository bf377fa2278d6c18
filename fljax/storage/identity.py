"""Whether two runs are the same experiment, and if not, how they differ.

An identity has each setting under its field's name. A component can add `FIELD revision`, for the
built-in methods in it that are beyond their first; `FIELD values`, for settings that have no
spelling; and `FIELD program`, the fingerprint of a user's code.
"""

import hashlib
import importlib.metadata
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from fljax import components, fingerprint, spelling
from fljax.components import Component
from fljax.data import Dataset
from fljax.engine.round import REVISION
from fljax.engine.simulation import Simulation

Identity = Mapping[str, str]

TRACER = "traced with"  # It explains a difference, and never makes one.
OPAQUE, UNKNOWN = "opaque ", "unknown"  # How a `program` starts that cannot be compared.
_IMPLIED = {"sampling": "fixed", "attacker_choice": "random"}  # In folders that lack the field.


def identify(simulation: Simulation) -> dict[str, str]:
    """Everything that decides a run's rows, by name. More `rounds` only add rows."""
    identity = {name: str(value) for name, value in simulation.settings().items()}
    del identity["rounds"]
    identity["data"] = identify_data(simulation.loaded)
    identity = without_reading(identity)
    identity = {name: text for name, text in identity.items() if _IMPLIED.get(name) != text}
    if simulation.first_weights:
        leaves = (jax.device_get(x).tobytes() for x in jax.tree.leaves(simulation.first_weights))
        identity["init_from"] = f"content {_hash(b'|'.join(leaves))[:16]}"
    identity["engine revision"] = str(REVISION) * (REVISION > 1)
    for name, component in simulation.components().items():
        identity[f"{name} revision"] = ", ".join(_revisions(component))
        if isinstance(component, Component) and _has_unspelt_values(component):
            identity[f"{name} values"] = _values(component)
    for name, found in simulation.fingerprints.items():
        identity[f"{name} program"] = OPAQUE * found.is_opaque + found.digest
        identity[TRACER] = f"jax {jax.__version__} and fljax {importlib.metadata.version('fljax')}"
    if components.has_users_code(simulation.partition):  # It runs on the host, and just once.
        identity["partition program"] = fingerprint.digest(
            simulation.split.rows, simulation.split.sizes
        )
    return {name: value for name, value in identity.items() if value or " " not in name}


def without_reading(identity: Identity) -> dict[str, str]:
    """The data's content says all that matters of how it was read."""
    reading = ("label", "client_column", "image_shape", "tokens")
    return {name: value for name, value in identity.items() if name not in reading}


def identify_data(dataset: Dataset) -> str:
    return f"content {dataset.digest[:16]}"


def differences(stored: Identity, identity: Identity) -> dict[str, str]:
    """For each field in which a stored run differs from this one, or may differ, a sentence."""
    names = [name for name in {**identity, **stored} if name != TRACER]
    changed = [name for name in names if stored.get(name) != identity.get(name)]
    programs = [name for name in changed if name.endswith(" program")]
    # A program follows from the other settings and from the model, so those are the cause.
    causes = [name for name in changed if name not in programs] or (
        ["model program"] if "model program" in programs else programs
    )
    causes = causes or [name for name in names if identity[name].startswith(OPAQUE)]
    found: dict[str, str] = {}
    for name in sorted(causes, key=lambda name: not name.endswith(" revision")):
        field, _, aspect = name.partition(" ")
        same_method = name_in(stored, field) == name_in(identity, field)
        if same_method or not aspect:
            found.setdefault(field, _explain(field, aspect, stored, identity))
    return found


def unequal(first: Identity, second: Identity) -> dict[str, str]:
    """`differences` between two identities of the same moment, where opaque programs agree."""
    return differences(first, second) if mark(first) != mark(second) else {}


def mark(identity: Identity) -> str:
    """Text that is equal for equal identities."""
    return json.dumps({k: v for k, v in identity.items() if k != TRACER}, sort_keys=True)


def is_opaque(identity: Identity) -> bool:
    return any(text.startswith(OPAQUE) for name, text in identity.items() if " program" in name)


def name_in(identity: Identity, field: str) -> str:
    """A component's name, without its arguments."""
    return identity.get(field, "").partition("(")[0]


def folder_name(identity: Identity, kinds: Sequence[str], text: str) -> str:
    """The names of these components, and a hash of the text."""
    names = [re.split(r"[^\w.]", identity[kind])[0][-40:] or "own" for kind in kinds]
    return "-".join([*names, digest(text)])


def digest(text: str) -> str:
    """A short hash, for the name of a file."""
    return _hash(text.encode())[:10]


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _explain(field: str, aspect: str, stored: Identity, identity: Identity) -> str:
    key = f"{field} {aspect}".strip()
    there, here, subject = stored.get(key), identity.get(key), name_in(identity, field)
    subject = f"{field} {subject}".strip()
    if not aspect:
        return f"{field} is {there} there and {here} here"
    if aspect == "revision":
        return (
            f"{subject} gives other results in this version of fljax (revision: {there or 1} there "
            f"and {here or 1} here)"
        )
    if there == UNKNOWN:
        return f"{subject} cannot be compared, as fljax 0.1.0 stored no fingerprint of it"
    if aspect == "values":
        return f"{subject} holds other values"
    if str(here).startswith(OPAQUE):
        return f"{subject} cannot be compared, as it calls back into Python while it runs"
    if stored.get(TRACER) != identity.get(TRACER) and field != "partition":
        return (
            f"{subject} cannot be compared, as it was traced with {stored.get(TRACER)} there and "
            f"{identity.get(TRACER)} here"
        )
    return f"{subject} computes something else now"


def _revisions(component: Any) -> Iterator[str]:
    """A user's subclass has none: its fingerprint covers what it inherits."""
    for part in components.parts(component):
        if components.is_built_in(part) and getattr(part, "revision", 1) > 1:
            known = isinstance(part, Component) and components.name_of(type(part), part.named)
            yield f"{known or part.spell().partition('(')[0]} {part.revision}"


def _has_unspelt_values(component: Component) -> bool:
    has_arrays = any(getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(component))
    return has_arrays or spelling.is_placeholder(component.spell())


def _values(component: Component) -> str:
    """Other objects in its fields count through the program that they go into."""
    plain = [
        components.is_built_in(part) and type(part).__name__
        if isinstance(part, Component)
        else part
        for part in components.parts(component)
        if isinstance(part, Component) or spelling.is_literal(part)
    ]
    return fingerprint.digest(*plain, *jax.tree.leaves(component))
