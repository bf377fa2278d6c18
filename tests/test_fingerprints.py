"""A plug-in is known by what it computes: every such edit counts, and no other."""

import importlib
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import flat, run
from PIL import Image

import fljax
from fljax import aggregators, attacks
from fljax.storage.identity import differences, identify

FILES = {
    "ideas.py": '''
import dataclasses, enum, functools, json, os, pathlib, types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image

import ideas_helper
from fljax import aggregators, attacks, data, defenses
from fljax.engine.schedules import Schedule
from fljax.inversion import Trigger

HERE = pathlib.Path(__file__).parent
S = 1.5
TABLE = np.array([0.25, 0.5])
SETTINGS = {"nested": {"gain": 1.01}}
CONFIG = types.SimpleNamespace(gain=1.02)
os.environ["IDEAS_GAIN"] = "1.03"


@dataclasses.dataclass
class Options:
    gain: float = 1.04


class Mode(enum.Enum):
    MILD = 1.05


def closure(gain):
    return lambda x: gain * x


def unrelated():
    return 1


@jax.jit
def compiled(x):
    return 1.06 * x


@jax.custom_vjp
def steep(x):
    return x


steep.defvjp(lambda x: (x, None), lambda _, gradient: (1.07 * gradient,))
CLOSED, PARTIAL = closure(1.08), functools.partial(jnp.multiply, 1.09)


class Base(attacks.Attack):
    def inherited(self, x):
        return 1.11 * x


class Flip(Base):
    """Sends the reverse."""

    gain = 1.12
    knowledge = "own"

    @property
    def level(self):
        return 1.13

    @staticmethod
    def static(x, gain=1.14):
        return gain * x

    def craft(self, key, state, view):
        import ideas_late

        rows = jax.vmap(lambda u: -S * u)(view.updates)  # Each row.
        numbers = [self.gain, self.level, SETTINGS["nested"]["gain"], CONFIG.gain, Options().gain]
        numbers += [Mode.MILD.value, float(os.environ["IDEAS_GAIN"]), ideas_late.GAIN]
        numbers += [json.loads((HERE / "gain.json").read_text())["gain"]]
        for step in (CLOSED, PARTIAL, compiled, self.inherited, self.static, ideas_helper.step):
            rows = step(rows)
        rows = jax.lax.cond(rows.sum() > 0, lambda: rows, lambda: 1.15 * rows)
        rows = jax.lax.fori_loop(0, 2, lambda _, x: 1.16 * x, rows)
        return rows * np.prod(numbers) * jnp.asarray(TABLE).sum() + rows.mean(0), state


class Logo(attacks.Poisoning):
    def trigger(self, shape, attacker=None, state=()):
        mask = np.asarray(Image.open(HERE / "logo.png"), np.float32)[..., None] / 255
        return Trigger(jnp.asarray(mask), jnp.ones(shape))


def rule(updates):
    return jnp.median(updates, axis=0)


class Momentum(aggregators.Aggregator):
    def init(self, setup):
        return jnp.full(setup.num_params, 0.001)

    def apply(self, key, state, updates):
        mean = updates.mean()
        return mean._replace(params=mean.params + state), 0.9 * mean.params

    def after_step(self, key, state, params):
        return 0.999 * params


class Noisy(defenses.Defense):
    def batch(self, client, key, batch):
        return batch._replace(inputs=batch.inputs + 0.02 * jax.random.normal(key, ()))

    def repair(self, key, state, server):
        return jax.tree.map(lambda x: 0.998 * x, server.weights), state


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.Dense(4, kernel_init=nn.initializers.normal(0.03))(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.Dropout(0.2, deterministic=not train)(steep(x)))


class Stripes(data.Partition):
    def owners(self, rng, labels, num_clients):
        return np.arange(len(labels)) // 2 % num_clients


class EveryOther(Schedule):
    def attacks(self, number, ranks):
        return super().attacks(number, ranks) & (number % 2 == 1)


def clipped(learning_rate):
    return optax.chain(optax.clip(0.7), optax.sgd(learning_rate))
''',
    "ideas_helper.py": "def step(x):\n    return 1.17 * x\n",
    "ideas_late.py": "GAIN = 1.18\n",
    "gain.json": '{"gain": 1.19}',
    "logo.png": "255",  # The brightness of its corner.
}
# For a field and its value: by name, the text that is replaced and what replaces it.
EDITS = {
    ("attack", "ideas.Flip"): {
        "a global in a lambda": ("S = 1.5", "S = 2.5"),
        "a sign in a lambda": ("-S * u", "S * u"),
        "an array": ("[0.25, 0.5]", "[0.25, 0.75]"),
        "a nested dict": ("1.01", "2.01"),
        "a config object": ("1.02", "2.02"),
        "an environment variable": ("1.03", "2.03"),
        "a dataclass's default": ("1.04", "2.04"),
        "an enum": ("1.05", "2.05"),
        "a jitted helper": ("1.06", "2.06"),
        "a closure": ("1.08", "2.08"),
        "a partial": ("1.09", "2.09"),
        "a base class": ("1.11", "2.11"),
        "a class attribute": ("1.12", "2.12"),
        "a property": ("1.13", "2.13"),
        "a default argument": ("1.14", "2.14"),
        "a branch": ("1.15", "2.15"),
        "a loop's body": ("1.16", "2.16"),
        "a loop's length": ("fori_loop(0, 2", "fori_loop(0, 3"),
        "another module": ("1.17", "2.17"),
        "a late import": ("1.18", "2.18"),
        "a JSON file": ("1.19", "2.19"),
        "an axis": ("rows.mean(0)", "rows.mean()"),
        "its knowledge": ('"own"', '"honest"'),
    },
    ("attack", "ideas.Logo"): {"a PNG file": ("255", "128")},
    ("aggregator", "ideas.rule"): {"a library's function": ("jnp.median", "jnp.mean")},
    ("aggregator", "ideas.Momentum"): {
        "the first state": ("0.001", "0.002"),
        "the next state": ("0.9 * mean", "0.8 * mean"),
        "a hook after the step": ("0.999", "0.99"),
    },
    ("defense", "ideas.Noisy"): {
        "a distribution": ("random.normal", "random.uniform"),
        "a hook on the server": ("0.998", "0.98"),
    },
    ("model", "ideas.Net"): {
        "an activation": ("nn.relu", "nn.tanh"),
        "an initialiser": ("0.03", "0.04"),
        "a layer that only acts in training": ("Dropout(0.2", "Dropout(0.3"),
        "a custom gradient": ("1.07", "2.07"),
    },
    ("partition", "ideas.Stripes"): {"a split": ("// 2", "// 3")},
    ("schedule", "ideas.EveryOther"): {"the rounds": ("number % 2", "number % 3")},
    ("client_optimizer", "ideas.clipped"): {"a client's clip": ("clip(0.7)", "clip(0.6)")},
    ("server_optimizer", "ideas.clipped"): {"the server's clip": ("clip(0.7)", "clip(0.6)")},
}
HARMLESS = [
    ("# Each row.", "# Every row.\n        # And another line."),
    ("Sends the reverse.", "Reverses."),
    ("rows", "sent"),
    ("compiled", "renamed"),
    ("return 1\n", "return 2\n"),
    ("import optax\n", "import optax\n\n\ndef added():\n    pass\n"),
    ("mean = updates.mean()", "unused = updates.norms\n        mean = updates.mean()"),
]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the files with these replacements, and forgets their modules unless told not to."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.setenv("IDEAS_GAIN", "")

    def forget():
        for name in FILES:
            sys.modules.pop(name.removesuffix(".py"), None)
        importlib.invalidate_caches()

    def write(*edits, reload=True):
        assert all(any(old in text for text in FILES.values()) for old, _ in edits)
        for name, text in FILES.items():
            for old, new in edits:
                text = text if "/ 255" in text and old == "255" else text.replace(old, new)
            if name.endswith(".png"):
                corner = np.full((3, 3), int(text), np.uint8)
                Image.fromarray(np.pad(corner, (0, 25))).save(tmp_path / name)
            else:
                (tmp_path / name).write_text(text)
        if reload:
            forget()

    write()
    yield write
    forget()


def identity_of(experiment):
    return identify(fljax.Simulation(experiment, devices=1))


@pytest.mark.parametrize(("field", "value"), EDITS)
def test_an_edit_counts_if_it_changes_the_computation(tiny, write, field, value):
    experiment = tiny(**{field: value})
    before = identity_of(experiment)
    write(*HARMLESS)
    assert identity_of(experiment) == before
    for name, edit in EDITS[field, value].items():
        write(edit)
        expected = {field: f"{field} {value} computes something else now"}
        assert differences(before, identity_of(experiment)) == expected, name


def test_an_edit_is_laid_at_the_right_door(tiny, write):
    experiment = tiny(attack="ideas.Flip", aggregator="ideas.Momentum", defense="ideas.Noisy")
    before = identity_of(experiment)
    write(("0.999", "0.99"))
    assert list(differences(before, identity_of(experiment))) == ["aggregator"]


@pytest.mark.slow
def test_other_processes_and_devices_find_the_same_identity(write, tmp_path):
    fields = dict(reversed(EDITS.keys()))
    program = "import json, fljax; from fljax.storage.identity import identify\n"
    program += f"print(json.dumps(identify(fljax.Simulation(fljax.Experiment(**{fields})))))"
    environment = os.environ | {"PYTHONHASHSEED": "1", "JAX_NUM_CPU_DEVICES": "3"}
    there = subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=tmp_path)
    assert json.loads(there) == identity_of(fljax.Experiment(**fields))


@pytest.mark.slow
def test_a_changed_global_is_noticed_and_compiled_again(tiny, write, tmp_path):
    """As in a notebook, where the class stays the same object."""
    ideas = importlib.import_module("ideas")
    experiment = tiny(attack=ideas.Flip(), rounds=1)
    first = run(experiment, out=tmp_path / "a")
    ideas.S = 3.0
    with pytest.raises(ValueError, match=r"attack ideas\.Flip computes something else now"):
        run(experiment, out=tmp_path / "a")
    for out in (None, tmp_path / "b"):
        norms = [
            x.clients.query("attacker == 1")["norm"] for x in (first, run(experiment, out=out))
        ]
        np.testing.assert_allclose(norms[1], 2 * norms[0], rtol=1e-5)


@pytest.mark.slow
def test_a_global_of_a_model_or_a_one_shot_call_is_read_again(tiny, write, monkeypatch):
    ideas, rows = importlib.import_module("ideas"), np.ones((3, 4))
    experiment = tiny(model=ideas.Net(), rounds=1)
    trained, sent = flat(run(experiment).params), attacks.get(ideas.Flip())(rows)
    monkeypatch.setattr(ideas, "steep", jax.lax.stop_gradient)
    monkeypatch.setattr(ideas, "S", 3.0)
    assert not np.array_equal(flat(run(experiment).params), trained)
    np.testing.assert_allclose(attacks.get(ideas.Flip())(rows), 2 * sent, rtol=1e-5)


def test_the_identity_is_of_the_code_that_ran(tiny, write, tmp_path):
    experiment = tiny(attack="ideas.Flip", rounds=1)
    importlib.import_module("ideas")
    write(("S = 1.5", "S = 2.5"), reload=False)
    run(experiment, out=tmp_path / "out")
    write(("S = 1.5", "S = 2.5"))
    with pytest.raises(ValueError, match="computes something else now"):
        run(experiment, out=tmp_path / "out")
    write()
    assert run(experiment, out=tmp_path / "out", callback=pytest.fail).summary["rounds"] == 1


def test_what_cannot_be_compared_is_never_taken_for_the_same(tiny, write, tmp_path, monkeypatch):
    def on_the_host(updates):
        return jax.pure_callback(lambda x: x.mean(0), jax.eval_shape(lambda: updates[0]), updates)

    opaque = tiny(aggregator=on_the_host, rounds=1)
    run(opaque, out=tmp_path / "out", devices=1)
    with pytest.raises(ValueError, match="cannot be compared, as it calls back into Python"):
        run(opaque, out=tmp_path / "out", devices=1)

    here = identity_of(tiny(aggregator="ideas.rule"))
    elsewhere = here | {"traced with": "jax 0.1"}
    assert not differences(elsewhere, here)
    (text,) = differences(elsewhere | {"aggregator program": "0"}, here).values()
    assert "cannot be compared, as it was traced with jax 0.1 there" in text


def test_a_plug_in_that_draws_without_its_key_is_refused(tiny, tmp_path):
    rule = tiny(aggregator=lambda updates: np.random.default_rng().random() * updates.mean(0))
    with pytest.raises(ValueError, match="draws random numbers without its key"):
        run(rule, out=tmp_path)
    assert not (tmp_path / "checkpoint.npz").exists()


def test_objects_without_a_spelling_differ_by_their_values(tiny):
    class Shift(attacks.Attack):
        by: np.ndarray

    def scaled(factor):
        return lambda updates: factor * updates.mean(0)

    for name, make in [
        ("attack", lambda n: Shift(np.full(3, n))),
        ("attack", lambda n: attacks.Blended(pattern=np.full((28, 28, 1), n / 2))),
        ("aggregator", scaled),
        ("aggregator", lambda n: aggregators.chain("nnm", scaled(n))),
    ]:
        a, same, other = (identity_of(tiny(**{name: make(n)})) for n in (0, 0, 1))
        assert a == same != other


@pytest.fixture
def swept(tiny, write, tmp_path):
    """Sweeps five rows, and returns the table and the rows that were trained."""
    rows = {str(lr): {"server_lr": lr} for lr in (0.4, 0.6, 0.8, 1.0)}
    rows["Mine"] = {"aggregator": "ideas.Momentum"}

    def swept(callback=lambda: None, **options):
        trained = set()
        options |= {"rows": rows, "seeds": 2, "out": tmp_path / "out", "progress": False}
        table = fljax.sweep(
            tiny(rounds=1),
            callback=lambda run, _: (trained.add(run["row"]), callback()),
            devices=1,
            **options,
        )
        return table, trained

    return swept


@pytest.mark.slow
def test_a_sweep_trains_only_the_edited_row_and_keeps_its_old_runs(swept, write, tmp_path, capsys):
    first, trained = swept(lambda: write(*HARMLESS))  # These come while it runs.
    assert len(trained) == 5 and (first["seeds"] == 2).all()
    write()
    assert swept()[1] == set()

    write(("0.999", "0.1"))
    listed = swept(dry_run=True)[0].query("status == 'pending'")
    assert set(listed["row"]) == {"Mine"} and not (tmp_path / "out/set_aside").exists()
    capsys.readouterr()
    second, trained = swept()
    said = capsys.readouterr().err
    assert "Setting 2 runs aside" in said and "ideas.Momentum computes something else" in said
    assert trained == {"Mine"} and "Their cells: Mine." in said
    aside = [fljax.load(x).summary["accuracy"] for x in (tmp_path / "out/set_aside").iterdir()]
    assert np.mean(aside) == pytest.approx(first["accuracy"].iloc[-1])
    assert second["accuracy"][:4].equals(first["accuracy"][:4])

    write(("mean = updates.mean()", "mean = updates.misspelt()"))
    broken, trained = swept()
    assert broken["failed"].tolist() == [0, 0, 0, 0, 2] and not trained
    write()
    undone, trained = swept()
    assert undone.equals(first) and not trained
