"""The papers' recipes for the public graphs. Each method's are in a TOML file beside this one."""

import functools
import tomllib
from importlib import resources
from typing import Any, NamedTuple

from jaxgcl import methods
from jaxgcl.optimizers import Adam
from jaxgcl.settings import match_name


class Preset(NamedTuple):
    """A method with its optimiser and number of steps, to pass to `fit`."""

    method: methods.Method
    optimizer: Adam
    steps: int


def available(method: str) -> list[str]:
    """List the data sets for which a method has a preset."""
    return [name for name in _recipes(method) if name != "all"]


def load(method: str, dataset: str) -> Preset:
    """Load a method's recipe for a data set."""
    recipes, known = _recipes(method), available(method)
    if (name := match_name(dataset, known)) is None:
        others = f"It has presets for {', '.join(known)}." if known else "It has no presets."
        raise ValueError(f"{method} has no preset for {dataset!r}. {others}")
    shared, own = recipes["all"], recipes[name]
    settings = {"components": None} | shared | own  # No paper reduces its features.
    optimizer = shared.get("optimizer", {}) | settings.pop("optimizer", {})
    steps = settings.pop("steps")
    return Preset(methods.named(method)(**settings), Adam(**optimizer), steps)


@functools.cache
def _recipes(method: str) -> dict[str, Any]:
    name = methods.name_of(methods.named(method)())
    # GRACE is GCA without adaptivity, and has the same settings.
    file = resources.files(__package__).joinpath("gca.toml" if name == "grace" else f"{name}.toml")
    return tomllib.loads(file.read_text("utf-8")) if file.is_file() else {}
