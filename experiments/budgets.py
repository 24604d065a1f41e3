"""Budgets: how many runs a study gets, and how far its recipes are cut."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jaxgcl as gcl

Preset = gcl.presets.Preset
Run = gcl.Trial
Cells = dict[tuple[str, str], list[Run]]
Recipe = Callable[[str], Preset | str]
BUDGETS = ("full", "paper", "laptop", "toy")
GCA_GRAPHS = ("amazon-photo", "amazon-computers", "coauthor-cs", "coauthor-physics")
CITATIONS = ("cora", "citeseer", "pubmed")
FIXED_VIEWS: dict[str, Any] = {"dropout_by": "column", "edge_rates": (0, 0)}  # Propagated once.
# In bfloat16 under `full`. Photo is not: at its learning rate, a run in bfloat16 has collapsed.
_ROUNDED = ("amazon-computers", "coauthor-cs", "coauthor-physics", "pubmed")
_PAPER_SEEDS = {"gca": 20, "asp": 5}


class Planner(NamedTuple):
    """Turns a study's intent into runs that suit a budget."""

    budget: str

    def pick(self, paper: Any, coarse: Any) -> Any:
        """Choose between the paper's list and a coarse one."""
        return {"paper": paper, "toy": coarse[:2]}.get(self.budget, coarse)

    def preset(self, name: str, steps: int | None = None, **changes: Any) -> Recipe:
        """A method's recipe for each data set, with some settings changed."""

        def recipe(dataset: str) -> Preset:
            full = gcl.presets.load(name, dataset.removesuffix("-before-2022"))
            short = self.budget in ("laptop", "toy") or (name, self.budget) == ("adgcl", "full")
            method, optimizer, most = _short(full, dataset) if short else full
            return Preset(method.replace(**changes), optimizer, most if steps is None else steps)

        return recipe

    def long(self, name: str, **changes: Any) -> Recipe:
        """A recipe with all its steps, since short runs cannot tell augmentations apart."""
        return (sampled if self.budget == "laptop" else self.preset)(name, **changes)

    def stand_in(self, name: str, graphs: Iterable[str]) -> Cells:
        """The full recipe with a sampled loss. `laptop` has a shorter form of it already."""
        rows = {} if self.budget == "laptop" else {f"{name.upper()}, sampled loss": sampled(name)}
        return self.cells(rows, graphs)

    def cells(
        self,
        rows: dict[str, Recipe],
        graphs: Iterable[str],
        paper: str = "",
        seeds: int = 3,
        **options: Any,
    ) -> Cells:
        """Cross rows with graphs and seeds. The budget `paper` has as many as that paper."""
        seeds = {"paper": _PAPER_SEEDS.get(paper, seeds), "toy": 1}.get(self.budget, seeds)
        return {
            (row, graph): [self._run(graph, recipe(graph), s, **options) for s in range(seeds)]
            for graph in (list(graphs)[:1] if self.budget == "toy" else graphs)
            for row, recipe in rows.items()
        }

    def _run(self, graph: str, recipe: Preset | str, seed: int, **options: Any) -> Run:
        if self.budget == "full" and graph in _ROUNDED and _is_exact(recipe):
            options = {"precision": "bfloat16"} | options
        if self.budget != "toy":
            return Run(graph, recipe, seed, **options)
        if not isinstance(recipe, str):
            tiny = {"width": 8, "hidden": (), "head_width": 8, "patience": None, "layers": 1}
            method = recipe.method
            method = method.replace(**{k: v for k, v in tiny.items() if k in method.to_dict()})
            recipe = Preset(method, recipe.optimizer, min(recipe.steps, 2))
        return Run("toys" if graph in gcl.datasets.COLLECTIONS else "toy", recipe, seed, **options)


PAPER = Planner("paper")


def sampled(name: str, **changes: Any) -> Recipe:
    """A paper's recipe with all its steps, but with the loss on a sample of the nodes."""
    return PAPER.preset(name, training="sampled", sample_size=1024, **changes)


def _is_exact(recipe: Preset | str) -> bool:
    """Say whether a recipe trains GCA or ASP on all pairs of nodes."""
    if isinstance(recipe, str) or not isinstance(recipe.method, gcl.methods.GCA | gcl.methods.ASP):
        return False
    return recipe.steps > 0 and recipe.method.training == "exact"


def _short(preset: Preset, dataset: str) -> Preset:
    """Adapt a paper's recipe to two cores."""
    method, optimizer, steps = preset
    quick, name = optimizer.replace(learning_rate=1e-3), gcl.methods.name_of(method)
    if name == "gca":
        # The paper's learning rates need thousands of steps to recover from their start.
        method = method.replace(training="sampled", sample_size=1024, scaling="robust")
        method = method.replace(hidden=(256,), width=256, head_width=1024, activation="elu")
        if dataset == "coauthor-cs":
            return Preset(method.replace(temperature=0.2), quick, 150)
        return Preset(method, quick.replace(learning_rate=5e-4), 100)
    if name == "asp" and dataset in CITATIONS:
        method = method.replace(training="sampled", directed_neighbours=False, patience=None)
        return Preset(method.replace(**FIXED_VIEWS), quick, steps)
    if name == "asp" and dataset == "actor":
        return Preset(method.replace(training="sampled"), optimizer, steps)
    if name == "bgrl":
        schedule = quick.replace(warmup_steps=60, decay_steps=600)
        return Preset(method.replace(horizon=600), schedule, 600)
    if name == "adgcl":
        return Preset(method, optimizer, steps * 20 // 150)
    return preset
