"""The entry point. JAX is imported only once the flags are known to be good."""

import atexit
import contextlib
import gc
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import fljax
from fljax.cli import flags
from fljax.values import SettingError, require, suggest

_USAGE = """\
fljax simulates federated learning under attack.

  fljax run [flags]    Run one experiment, or go on with it, and write its tables and its report.
  fljax sweep [flags]  Run a table of them. A flag that is given more than once is an axis.
  fljax report FOLDER  Rebuild the tables and the report of a sweep, even while it runs. Several
                       folders are reported as one.
  fljax scan RUN       Look for a backdoor in a run's last model.
  fljax export RUN     Write a run's last model to a file, for flax or PyTorch.
  fljax data DATA      Count the samples, classes and clients. It takes the flags for reading data,
                       --partition, --clients and --seed, and --plot=FILE draws the split.
  fljax list           Show the data sets, models, attacks, rules and defences.

Examples:
  fljax run --preset=demo --defense=all_targets --out=runs/a
  fljax sweep --attack=lie --attack=ipm --aggregator=fedavg --aggregator=median --seeds=3"""

_FLAGFILE = {"flagfile": "Reads flags from a file, such as a run's config.flags. Later flags win."}
_HELP = {
    "Flags of `fljax run` and `fljax sweep`": flags.FIELDS | flags.PLACE | _FLAGFILE,
    "Further flags of `fljax run`": flags.RUN | flags.HOSTS,
    "Further flags of `fljax sweep`": flags.SWEEP,
    "Flags of `fljax report`": flags.REPORT,
    "Flags of `fljax scan`": flags.SCAN,
    "Flags of `fljax export`": flags.EXPORT,
}
_MISTAKE = 2


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which a run treats as it does Ctrl-C."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command. A user's mistake ends it with one message and exit status 2."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or arguments[0] == "help" or {"-h", "--help"} & set(arguments):
        sections = (f"{title}:\n{flags.describe(helps)}" for title, helps in _HELP.items())
        print(_USAGE, *sections, sep="\n\n")
        return
    commands = {f.__name__[1:]: f for f in (_run, _sweep, _report, _scan, _export, _data, _list)}
    name, *rest = arguments
    gc.set_threshold(50_000)  # Imports, tracing and drawing make many objects, and little garbage.
    atexit.register(gc.freeze)  # Else Python searches them all for garbage as it ends.
    warnings.formatwarning = lambda message, *_, **__: f"fljax: warning: {message}\n"
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        require(name in commands, f"Unknown command {name!r}. {suggest(name, commands)}")
        commands[name](rest)
    except SettingError as error:
        print(f"fljax: {error}", file=sys.stderr)
        sys.exit(_MISTAKE)
    except KeyboardInterrupt as stop:
        advice = " The same command goes on from here." * (name in ("run", "sweep"))
        print(f"fljax: interrupted.{advice}", file=sys.stderr, flush=True)
        # All is saved, and an ordinary exit would wait for the round that the devices are in.
        _exit_now(128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT))
    finally:
        signal.signal(signal.SIGTERM, previous)


def _terminate(*_: Any) -> None:
    raise _Terminated


def _exit_now(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


@contextlib.contextmanager
def _connected(options: dict[str, Any]) -> Iterator[None]:
    """Joins other processes, if asked. One that fails alone must not wait for them to end."""
    place = {name: options.pop(name) for name in flags.HOSTS if name in options}
    if not place:
        yield
        return
    from fljax.runtime.hosts import SharedError

    fljax.connect(**place, **{k: options[k] for k in ("devices", "deterministic") if k in options})
    try:
        yield
    except SharedError:
        raise
    except SettingError as error:
        print(f"fljax: {error}", file=sys.stderr)
        _exit_now(_MISTAKE)
    except Exception:
        traceback.print_exc()
        print(
            "fljax: this process failed, or lost another. Start all again to go on from the last "
            "checkpoint.",
            file=sys.stderr,
        )
        _exit_now(1)


def _run(arguments: Sequence[str]) -> None:
    experiment, options = flags.parse_run(arguments)
    from fljax.cli.data_summary import labels_of
    from fljax.reports.wording import verdict
    from fljax.runtime.compilation_cache import keep_whole_programs
    from fljax.runtime.hosts import is_first
    from fljax.storage.folder import default_folder
    from fljax.storage.identity import identify
    from fljax.study.runner import run_simulation

    keep_whole_programs()
    with _connected(options):
        out = options.pop("out", None)
        simulation = fljax.Simulation(experiment, **options)
        if simulation.dataset.label and is_first():
            print(f"Labels: {labels_of(simulation.dataset)}.", file=sys.stderr)
        identity = identify(simulation)
        out = out or default_folder(identity, experiment.rounds)
        result = run_simulation(simulation, out, progress=True, identity=identity)
    if is_first():
        print(verdict(result.summary))
        print(f"Report: {result.folder}/report.html")


def _sweep(arguments: Sequence[str]) -> None:
    shared, options = flags.parse_sweep(arguments)
    from fljax.reports.report import describe, list_runs
    from fljax.runtime.compilation_cache import keep_whole_programs
    from fljax.storage.identity import digest
    from fljax.study.sweeps.cluster import dask_executor

    keep_whole_programs()
    how = ("dry_run", "dask", "runs_at_once", "workers", *flags.PLACE)
    what = {k: v for k, v in options.items() if k not in how}
    out = options.setdefault("out", f"runs/sweep-{digest(repr((shared, what)))}")
    if not {"dask", "runs_at_once", "devices"} & options.keys():
        options.setdefault("workers", None)
    cluster = dask_executor(options.pop("dask")) if "dask" in options else contextlib.nullcontext()
    with cluster as executor:
        table = fljax.sweep(shared, **options, executor=executor)
    print(list_runs(table) if options.get("dry_run") else describe(out))


def _report(arguments: Sequence[str]) -> None:
    folders, options = flags.parse_report(arguments)
    from fljax.reports.report import describe
    from fljax.reports.results import run_in

    if len(folders) == 1 and not options and run_in(Path(folders[0]).expanduser()):
        fljax.report(*folders)
        print(describe(*folders))
        return
    out, results = options.pop("out", folders[0]), fljax.results(*folders)
    results.write(out, **options)
    print(f"{results}\n\nReport: {Path(out) / 'report.html'}")


def _scan(arguments: Sequence[str]) -> None:
    folder, options = flags.parse_folder("scan", flags.SCAN, arguments)
    fljax.keep_compiled_programs()
    out, run = Path(options.pop("out", folder)), _load(folder, options.pop("model", None))
    found = fljax.scan(run, **options)
    print(found)
    found.save(out)
    print(f"Triggers and class distances: {out / 'scan.png'}")


def _export(arguments: Sequence[str]) -> None:
    folder, options = flags.parse_folder("export", flags.EXPORT, arguments)
    require(options.get("to"), "fljax export needs a file, as in --to=model.safetensors.")
    run = _load(folder, options.pop("model", None))
    run.export(**options)
    print(f"Model: {options['to']}")
    if scaling := run.model.scaling:
        mean, deviation = (", ".join(f"{x:.7g}" for x in values) for values in scaling)
        print(f"It takes (input - mean) / deviation.\nMean: {mean}\nDeviation: {deviation}")


def _load(folder: str, model: str | None) -> "fljax.Result":
    return fljax.load(folder, **{"model": model} if model else {})


def _data(arguments: Sequence[str]) -> None:
    experiment, options = flags.parse_data(arguments)
    from fljax.cli.data_summary import describe

    print(describe(experiment, **options))


def _list(arguments: Sequence[str]) -> None:
    require(not arguments, f"fljax list takes no arguments, but got {' '.join(arguments)!r}.")
    from fljax.cli.catalog import describe

    print(describe())
