"""The entry point. JAX is imported only once the flags are known to be good."""

import sys
import warnings
from collections.abc import Sequence

from fljax.cli import flags
from fljax.values import SettingError, require, suggest

_USAGE = """\
fljax simulates federated learning under attack.

  fljax run [flags]    Run one experiment, and write its tables and its report.
  fljax data DATA      Count the samples, classes and clients. It takes --label, --partition,
                       --clients and --seed, and --plot=FILE draws the split.
  fljax list           Show the data sets, models, attacks, rules and defences.

Example:
  fljax run --preset=demo --defense=all_targets --out=runs/a

Flags of `fljax run`:"""

_MISTAKE, _INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command. A user's mistake ends it with one message and exit status 2."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or arguments[0] == "help" or {"-h", "--help"} & set(arguments):
        print(_USAGE, flags.describe(), sep="\n")
        return
    commands = {"run": _run, "data": _data, "list": _list}
    name, *rest = arguments
    warnings.formatwarning = lambda message, *_, **__: f"fljax: warning: {message}\n"
    try:
        require(name in commands, f"Unknown command {name!r}. {suggest(name, commands)}")
        commands[name](rest)
    except SettingError as error:
        print(f"fljax: {error}", file=sys.stderr)
        sys.exit(_MISTAKE)
    except KeyboardInterrupt:
        print("fljax: interrupted.", file=sys.stderr)
        sys.exit(_INTERRUPTED)


def _run(arguments: Sequence[str]) -> None:
    experiment, options = flags.parse(arguments)
    from fljax.engine.simulation import Simulation
    from fljax.study.identity import default_folder
    from fljax.study.result import verdict
    from fljax.study.runner import run_simulation

    out = options.pop("out")
    simulation = Simulation(experiment, **options)
    result = run_simulation(simulation, out or default_folder(simulation), progress=True)
    print(verdict(result.summary))
    print(f"Report: {result.folder}/report.html")


def _data(arguments: Sequence[str]) -> None:
    experiment, options = flags.parse_data(arguments)
    from fljax.study.census import describe

    print(describe(experiment, **options))


def _list(arguments: Sequence[str]) -> None:
    require(not arguments, f"fljax list takes no arguments, but got {' '.join(arguments)!r}.")
    from fljax.study.catalog import describe

    print(describe())
