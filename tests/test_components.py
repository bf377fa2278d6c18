import ast
import dataclasses
import functools
import subprocess
import sys
from pathlib import Path
from typing import Literal

import jax
import numpy as np
import optax
import pytest

from fljax.aggregators import Aggregator, FedAvg
from fljax.attacks import DBA, Attack
from fljax.cli.catalog import FAMILIES
from fljax.defenses import AllTargets, Defense, NoDefense
from fljax.training import Optimizer


class Wrapper(Attack):
    base: Attack = DBA()
    mode: Literal["std", "unit"] = "unit"
    levels: tuple[float, ...] = (1.0,)


@dataclasses.dataclass(frozen=True)
class Decorated(Attack):
    strength: float = 1.0


@pytest.mark.parametrize(
    "text", ["all_targets", "All-Targets", " ALLTARGETS() ", "'all_targets'", "all-targets()"]
)
def test_names_ignore_case_and_separators(text):
    assert Defense.resolve(text) == AllTargets()


@pytest.mark.parametrize("value", [None, "none", "None", NoDefense])
def test_no_defence_has_several_spellings(value):
    assert Defense.resolve(value) == NoDefense()


def test_arguments_nest_and_bare_words_are_text():
    attack = Attack.resolve("test_components.Wrapper(dba(3, lr=1e-3, redraw=false), std, [1, 2])")
    assert attack == Wrapper(DBA(target=3, lr=0.001, redraw=False), "std", (1.0, 2.0))
    assert Attack.resolve(attack.spell()) == attack


@pytest.mark.parametrize(("family", "name"), [(f, name) for f in FAMILIES for name in f.named])
def test_every_built_in_reads_back_its_own_spelling(family, name):
    required = {"robust_lr": "(theta=2)", "chain": "(nnm(f=1), crfl(base=rfa(init=mean)))"}
    required |= {"mix": "(dba(target=1), lie)", "exponential": "(0.9)", "steps": "([1, 2], 0.5)"}
    required |= {"chain": "(mixup(0.5), lin)"} if family.kind == "defense" else {}
    component = family.resolve(name + required.get(name, ""))
    assert family.resolve(component.spell()) == component


@pytest.mark.parametrize(
    "text",
    [
        "dba(target=__import__('pathlib').Path('{}').touch())",
        "os.mkdir('{}')",
        "pathlib.Path('{}').touch()",
        "dba(**{{'target': open('{}', 'w')}})",
    ],
)
def test_a_spelling_is_never_evaluated(text, tmp_path):
    for family in (Attack, Aggregator, Optimizer):
        with pytest.raises(ValueError):
            family.resolve(text.format(tmp_path / "made"))
    assert not list(tmp_path.iterdir())


def test_floats_are_traced_and_the_rest_is_static():
    structure = jax.tree.structure
    assert structure(Attack.resolve("dba(lr=1)")) == structure(Attack.resolve(DBA(lr=0.5)))
    assert structure(DBA(epochs=1)) != structure(DBA(epochs=2))
    assert jax.jit(lambda attack: attack.base.lr * 2)(Wrapper(DBA(lr=0.25))) == 0.5


@pytest.mark.parametrize("component", [DBA(), Decorated(2.0)])
def test_components_are_frozen_pytrees(component):
    assert jax.tree.map(lambda x: x, component) == component
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(component, dataclasses.fields(component)[0].name, 3)


def test_numpy_scalars_become_plain_numbers():
    attack = Attack.resolve(DBA(target=np.int64(3), lr=np.float64(0.5)))
    assert attack.spell() == DBA(target=3, lr=0.5).spell()


def test_a_component_of_another_kind_is_refused():
    with pytest.raises(ValueError, match="is no attack"):
        Attack.resolve(FedAvg())


def test_optimizers_come_from_text_or_from_optax():
    from_python = Optimizer.resolve(functools.partial(optax.adam, b1=0.8))
    assert from_python == Optimizer.resolve("Adam(b1=0.8)")
    assert from_python.spell() == "adam(b1=0.8)"
    with pytest.raises(ValueError, match="without the call"):
        Optimizer.resolve(optax.adam(0.1))


def test_imports_point_one_way():
    # In a process of its own, because it switches off every logger.
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)


def test_importing_changes_no_setting_and_starts_no_device():
    program = """
import os, sys, fljax, fljax.cli.main
fljax.Experiment()
assert "jax" not in sys.modules
import jax
settings, environment = dict(jax.config.values), dict(os.environ)
fljax.run, fljax.Simulation, fljax.attacks, fljax.defenses, fljax.aggregators
assert all(jax.config.values[name] == value for name, value in settings.items())
assert dict(os.environ) == environment and "flax.nnx" not in sys.modules
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a device has started.
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_engine_imports_no_method_but_the_neutral_ones():
    neutral = {"none", "fedavg", "plain", "constant", "random"}
    methods = {x.__name__ for f in FAMILIES for name, x in f.named.items() if name not in neutral}
    package, named = Path(__file__).parents[1] / "fljax", set()
    files = [package / "aggregators/streaming.py", package / "aggregators/oneshot.py"]
    for layer in ("engine", "runtime", "storage", "reports", "study", "cli"):
        files += package.glob(f"{layer}/**/*.py")
    for file in files:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fljax"):
                named |= {alias.name for alias in node.names}
    assert "FedAvg" in named and not named & methods
