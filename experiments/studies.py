"""The studies. Each is a table whose cells are lists of runs."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jaxgcl as gcl
from experiments.budgets import (
    CITATIONS,
    FIXED_VIEWS,
    GCA_GRAPHS,
    PAPER,
    Cells,
    Planner,
    Preset,
    Recipe,
    sampled,
)
from experiments.variants import AuthorsASP

WEBKB = ("texas", "cornell", "wisconsin")
ASP_GRAPHS = (*CITATIONS, *WEBKB, "actor")
ASP_ABLATED = ("cora", *WEBKB, "actor")
PROTOCOL_GRAPHS = ("texas", "cornell", "cornell-before-2022", "wisconsin", "actor")
ALL_GRAPHS = (*CITATIONS, *GCA_GRAPHS, "facebook", *WEBKB, "actor", "chameleon-filtered")
BASELINES = ("features", "two hops", "both")


def plain(name: str, steps: int | None = None, **changes: Any) -> Recipe:
    """A method's plain defaults, with some settings changed."""
    kind = gcl.methods.named(name)
    return lambda _: Preset(kind(**changes), kind.optimizer, kind.steps if steps is None else steps)


def fixed(*names: str) -> dict[str, Recipe]:
    """Rows that are the same for every data set."""
    return {name: (lambda _, name=name: name) for name in names}  # type: ignore[misc]


def rivals() -> dict[str, Recipe]:
    """The rows beside GCA and ASP. DGI and MVGRL have their plain defaults."""
    rows = {"DGI": plain("dgi"), "MVGRL": plain("mvgrl"), "Hop": plain("hop")}
    return rows | fixed("supervised GCN", "raw features", *BASELINES)


def default(plan: Planner) -> Cells:
    """The default method beside no training."""
    rows = {"Hop": plain("hop"), "Hop, step 0": plain("hop", 0)} | fixed(*BASELINES)
    return plan.cells(rows, (*ALL_GRAPHS, "minesweeper"))


def default_ablation(plan: Planner) -> Cells:
    """The default method without each ingredient."""
    unalike, alike = gcl.hop().own_weights
    changes: dict[str, dict[str, Any]] = {
        "Hop": {},
        "no training": {"steps": 0},
        "no diffusion of the learned block": {"teleport": 1},
        "no smoothed block": {"smoothed_weight": 0},
        "own block always light": {"own_weights": (alike, alike)},
        "own block always heavy": {"own_weights": (unalike, unalike)},
        "unit rows, no robust scaling": {"scaling": "unit"},
    }
    rows = {row: plain("hop", **change) for row, change in changes.items()}
    return plan.cells(rows, ("cora", "amazon-photo", "wisconsin"), seeds=1)


def plain_defaults(plan: Planner) -> Cells:
    """GCA and ASP with plain defaults."""
    rows = {
        "GCA": plain("gca"),
        "GCA, step 0": plain("gca", 0),
        "GCA, all columns": plain("gca", components=None),
        "ASP": plain("asp"),
        "ASP, step 0": plain("asp", 0),
        "ASP, not centred": plain("asp", centred=False),
    }
    graphs = (*CITATIONS, *GCA_GRAPHS[:2], "wisconsin", "actor")
    return plan.cells(rows | fixed(*BASELINES), graphs)


def gca_centrality(plan: Planner) -> Cells:
    """GCA with each centrality, beside its rivals."""
    graphs = plan.pick((*GCA_GRAPHS, "wiki-cs"), GCA_GRAPHS)
    others = {f"GCA, {k}": plan.preset("gca", centrality=k) for k in ("pagerank", "eigenvector")}
    cells = plan.cells({"GCA, degree": plan.preset("gca")}, graphs, "gca")
    cells |= plan.cells(others, graphs, "gca", seeds=1)
    cells |= plan.stand_in("gca", graphs)
    return cells | plan.cells({"GCA, step 0": plan.preset("gca", 0)} | rivals(), graphs, "gca")


def gca_ablation(plan: Planner) -> Cells:
    """GCA with edges and columns dropped adaptively or uniformly."""
    names = ("GCA, degree", "uniform columns", "uniform edges", "both uniform")
    rows = {
        name: plan.long("gca", adaptive_edges=edges, adaptive_columns=columns)
        for name, (edges, columns) in zip(
            names, itertools.product((True, False), repeat=2), strict=True
        )
    }
    return plan.cells(rows, plan.pick(GCA_GRAPHS, GCA_GRAPHS[1:2]), "gca", seeds=6)


def gca_rates(plan: Planner) -> Cells:
    """GCA on Photo over a grid of edge and column rates."""
    rates = plan.pick([i / 10 for i in range(1, 10)], [0.1, 0.9])
    grid = {
        (f"edges {e}", f"columns {c}"): plan.long("gca", edge_rates=(e, e), column_rates=(c, c))
        for e, c in itertools.product(rates, rates)
    }
    return _grid(plan, grid, "amazon-photo", "gca")


def gca_cap(plan: Planner) -> Cells:
    """GCA at rates of 0.9, with and without its cap."""
    high = functools.partial(plan.long, "gca", edge_rates=(0.9, 0.9), column_rates=(0.9, 0.9))
    return plan.cells({"cap 0.7": high(), "no cap": high(cap=1)}, GCA_GRAPHS[:1], "gca")


def asp_distance(plan: Planner) -> Cells:
    """ASP with each distance, beside its rivals."""
    rows = {f"ASP, {d}": plan.preset("asp", distance=d) for d in ("jaccard", "cosine")}
    cells = plan.cells(rows, ASP_GRAPHS, "asp", seeds=5)
    cells |= plan.stand_in("asp", CITATIONS)
    return cells | plan.cells({"ASP, step 0": plan.preset("asp", 0)} | rivals(), ASP_GRAPHS, "asp")


def asp_protocol(plan: Planner) -> Cells:
    """ASP under the paper's own 60/20/20 splits of each class."""
    rows = {"ASP, 60/20/20": plan.preset("asp"), "ASP, step 0": plan.preset("asp", 0)}
    rows |= fixed("raw features", "two hops")
    return plan.cells(rows, PROTOCOL_GRAPHS, "asp", seeds=5, protocol="60/20/20")


def asp_code(plan: Planner) -> Cells:
    """ASP on CiteSeer, as in the paper and as in its authors' code."""
    paper: Any = plan.preset("asp")

    def code(dataset: str) -> Preset:
        method, optimizer, steps = paper(dataset)
        return Preset(AuthorsASP(**method.to_dict()), optimizer, steps)

    return plan.cells({"the paper": paper, "the code": code}, ["citeseer"], "asp")


def asp_ablation(plan: Planner) -> Cells:
    """ASP without each of its losses."""

    def without(loss: int) -> Recipe:
        def recipe(dataset: str) -> Preset | str:
            weights = gcl.presets.load("asp", dataset).method.to_dict()["loss_weights"]
            kept = [weight * (i != loss) for i, weight in enumerate(weights)]
            return plan.preset("asp", loss_weights=kept)(dataset)

        return recipe

    names = ("attribute", "structure", "cross")
    rows = {"ASP": plan.preset("asp")} | {f"no {n} loss": without(i) for i, n in enumerate(names)}
    return plan.cells(rows, plan.pick(ASP_GRAPHS, ASP_ABLATED), "asp", seeds=5)


def asp_sensitivity(dataset: str) -> Callable[[Planner], Cells]:
    """ASP over a grid of k and l."""

    def study(plan: Planner) -> Cells:
        ks, ls = plan.pick(range(20, 71, 10), [20, 70]), plan.pick([10, 20, 30], [10, 30])
        steps = 150 if plan.budget == "laptop" and dataset in CITATIONS else None
        grid = {
            (f"k = {k}", f"l = {far}"): plan.preset("asp", steps, neighbours=k, long_hops=far)
            for k, far in itertools.product(ks, ls)
        }
        return _grid(plan, grid, dataset, "asp")

    study.__doc__ = f"ASP on {dataset.title()} over a grid of k and l."
    return study


def sampling(plan: Planner) -> Cells:
    """The papers' recipes with exact, sampled and minibatch training."""
    cells: Cells = {}
    for name, graph in (("gca", "cora"), ("asp", "cora"), ("asp", "citeseer")):
        views = FIXED_VIEWS if name == "asp" else {}
        batched = functools.partial(PAPER.preset, name, training="minibatch", **views)
        rows = {
            "exact": PAPER.preset(name),
            "sampled": sampled(name),
            "minibatch": batched(),
            "minibatch, 256 components": batched(components=256),
        }
        cells |= _column(plan, rows, name, graph)
    return cells


def precision(plan: Planner) -> Cells:
    """The same runs in float32 and in bfloat16."""
    cells: Cells = {}
    jobs = ("gca", "cora"), ("asp", "cora"), ("gca", "amazon-photo")
    for (name, graph), kind in itertools.product(jobs, ("float32", "bfloat16")):
        cells |= _column(plan, {kind: plan.preset(name)}, name, graph, precision=kind)
    return cells


def toolkit(plan: Planner) -> Cells:
    """The standard methods beside their own step 0."""
    graphs = dict.fromkeys(("dgi", "mvgrl", "cca_ssg", "gca"), "cora")
    graphs |= {"bgrl": "amazon-photo"} | ({} if plan.budget == "toy" else {"graphcl": "mutag"})
    cells: Cells = {}
    for name, graph in graphs.items():
        rows = {"trained": plan.preset(name), "step 0": plan.preset(name, 0)}
        cells |= _column(plan, rows, name, graph)
    return cells


def masked_autoencoder(plan: Planner) -> Cells:
    """GraphMAE on Cora."""
    rows = {"GraphMAE": plan.preset("graphmae"), "GraphMAE, step 0": plan.preset("graphmae", 0)}
    rows |= {"plain defaults": plain("graphmae"), "plain defaults, step 0": plain("graphmae", 0)}
    return plan.cells(rows | fixed(*BASELINES), ["cora"])


def whole_graphs(plan: Planner) -> Cells:
    """Methods for whole graphs."""
    rows: dict[str, Recipe] = {}
    for row, name in {"InfoGraph": "infograph", "GraphCL": "graphcl", "AD-GCL": "adgcl"}.items():
        rows |= {row: plan.preset(name), f"{row}, step 0": plan.preset(name, 0)}
    rows |= fixed("summed features", "Weisfeiler-Lehman")
    return plan.cells(rows, ("proteins", "nci1", "imdb-binary"))


def _column(plan: Planner, rows: dict[str, Recipe], name: str, graph: str, **options: Any) -> Cells:
    """The cells of one method on one graph, in a column that names both."""
    cells = plan.cells(rows, [graph], **options)
    return {(row, f"{name} on {graph}"): runs for (row, _), runs in cells.items()}


def _grid(plan: Planner, grid: dict[tuple[str, str], Recipe], dataset: str, paper: str) -> Cells:
    return {
        at: plan.cells({"": recipe}, [dataset], paper)["", dataset] for at, recipe in grid.items()
    }


STUDIES: dict[str, Callable[[Planner], Cells]] = {
    "default": default,
    "default-ablation": default_ablation,
    "plain-defaults": plain_defaults,
    "gca-centrality": gca_centrality,
    "gca-ablation": gca_ablation,
    "gca-rates": gca_rates,
    "gca-cap": gca_cap,
    "asp-distance": asp_distance,
    "asp-protocol": asp_protocol,
    "asp-code": asp_code,
    "asp-ablation": asp_ablation,
    "asp-cora-grid": asp_sensitivity("cora"),
    "asp-texas-grid": asp_sensitivity("texas"),
    "sampling": sampling,
    "precision": precision,
    "toolkit": toolkit,
    "graphmae": masked_autoencoder,
    "whole-graphs": whole_graphs,
}
