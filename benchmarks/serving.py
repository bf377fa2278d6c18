"""A peer's side of a benchmark: it reads one request a line, and answers each with a line."""

import importlib.util
import json
import resource
import sys
import time
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch


def without_init(package: str, *folders: str) -> None:
    """Lets a package's modules be imported without the framework that its `__init__` loads."""
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    for depth in range(len(folders) + 1):
        module = types.ModuleType(".".join((package, *folders[:depth])))
        module.__path__ = [str(Path(spec.origin).parent.joinpath(*folders[:depth]))]
        sys.modules[module.__name__] = module


def serve(tasks: Mapping[str, Callable[[Any, Any], Callable[[], Any]]]) -> None:
    """A task takes the job's arrays and the request, and returns the work to time."""
    for line in sys.stdin:
        request = json.loads(line)
        with np.load(request["job"]) as job:
            work = tasks[request["task"]](job, request)
        if request.get("warm_up"):
            work()
        started = time.perf_counter()
        check = work()
        answer = {
            "seconds": time.perf_counter() - started,
            "check": check,
            "version": torch.__version__,
            "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        }
        del work
        print(json.dumps(answer), flush=True)
