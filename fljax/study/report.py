"""`report.html`: one file, with no script and no outside resource."""

import base64
import io
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from fljax.data import Samples
from fljax.study import figures
from fljax.study.result import Result, percent, verdict

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fljax.study", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_TEMPLATES.filters["percent"] = percent


class _Tile(NamedTuple):
    image: str
    title: str
    note: str
    is_target: bool


def render(result: Result) -> str:
    """The report's HTML."""
    settings = result.simulation.settings()
    planted, inverted = _triggers(result)
    evaluated = result.metrics["accuracy"].notna().any()
    finite = np.isfinite(result.clients["norm"]).any()
    return _TEMPLATES.get_template("report.html").render(
        names={
            kind: settings[kind].partition("(")[0] for kind in ("attack", "defense", "aggregator")
        },
        summary=result.summary,
        verdict=verdict(result.summary),
        settings=settings,
        curves=_svg(figures.curves(result.metrics)) if evaluated else None,
        updates=_svg(figures.updates(result.clients)) if finite else None,
        weights=_svg(figures.weights(result.clients)) if len(result.clients) else None,
        planted=planted,
        inverted=inverted,
    )


def _triggers(result: Result) -> tuple[_Tile | None, list[_Tile]]:
    """The true trigger and the inverted ones, on mid-grey so that dark pixels show too."""
    plan, state = result.simulation.plan, result.state
    if state is None or result.summary["status"] == "diverged" or len(plan.model.input_shape) != 3:
        return None, []
    grey = np.full((1, *plan.model.input_shape), 0.5, np.float32)
    planted, target = None, None
    if triggered := plan.attack.test_inputs(
        state.attack, Samples(jnp.asarray(grey), jnp.zeros(1, int))
    ):
        target = int(triggered.labels[0])
        planted = _Tile(_png(triggered.inputs[0]), f"True, to {target}", "", is_target=True)
    found = jax.device_get(plan.defense.inverted(state.defense))
    if found is None:
        return planted, []
    rows = zip(found.trigger.stamp(grey), found.targets, found.size, strict=True)
    return planted, [
        _Tile(
            _png(image),
            f"To {to}",
            f"{size:.1f} pixels" if size < np.inf else "failed",
            to == target,
        )
        for image, to, size in rows
    ]


def _png(image: Any) -> str:
    pixels = np.round(255 * np.clip(image, 0, 1)).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]).save(file, "png")
    return _data_url("image/png", file)


def _svg(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="svg", dpi=150)
    return _data_url("image/svg+xml", file)


def _data_url(media_type: str, file: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"
