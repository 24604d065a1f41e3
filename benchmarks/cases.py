"""What is timed. Each case is built only when it is about to run."""

import functools
import operator
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxgcl as gcl
from benchmarks import jobs
from benchmarks.measure import PeerTask, Work

Cases = dict[str, Callable[[], Work]]
partial = functools.partial
_SHAPES: dict[str, dict[str, Any]] = {
    "small dense": {"nodes": 2000, "skew": 0},
    "small sparse": {"nodes": 2000, "skew": 0, "columns": 2000, "density": 0.01},
    "large hubs": {"nodes": 60_000, "skew": 0.8, "degree": 20},
    "large sparse": {"nodes": 60_000, "skew": 0, "columns": 20_000, "density": 0.002},
    "million": {"nodes": 1_000_000, "skew": 0, "columns": 1},
    "tiny": {"nodes": 200, "columns": 16},
}
_PEER_STEPS = {
    "gca": ("cora", "amazon-photo", "amazon-computers", "coauthor-cs", "coauthor-physics"),
    "asp": ("cora", "pubmed"),
    "dgi": ("cora", "pubmed"),
}
EXACT_STEPS = [("gca", "cora"), ("asp", "cora"), *(("gca", on) for on in _PEER_STEPS["gca"][1:4])]
_TOO_LARGE_FOR_THE_PEER = {("gca", "coauthor-physics"), ("asp", "pubmed")}


@functools.lru_cache(4)
def data(name: str) -> gcl.datasets.Dataset:
    """Generate one of the shapes, or load a real graph."""
    return gcl.datasets.planted(**_SHAPES[name]) if name in _SHAPES else gcl.datasets.load(name)


def jitted(function: Callable[..., Any], *arguments: Any, **options: Any) -> Work:
    """Time a pure function."""
    return Work(partial(jax.jit(function), *jax.device_put(arguments)), **options)


def rows(count: int, width: int) -> np.ndarray:
    """Return a random matrix."""
    return np.random.default_rng(width).standard_normal((count, width), np.float32)


def propagation(graph: gcl.Graph, width: int, ready: bool = False, **options: Any) -> Work:
    """S x and its backward pass. With `ready`, only the sparse product, without normalising."""

    spread: Any = operator.matmul if ready else gcl.propagate
    over = gcl.SparseMatrix.from_scipy(graph.adjacency()) if ready else graph

    def both(over: Any, x: jax.Array) -> Any:
        y, backward = jax.vjp(partial(spread, over), x)
        return backward(y)

    count = graph.num_nodes if ready else len(graph.node_mask)
    return jitted(both, over, rows(count, width), **options)


def ring_or_star(star: bool, n: int) -> Work:
    """Propagation where one node has every edge, or each node has two."""
    others = np.arange(1, n)
    return propagation(gcl.Graph.from_edges((others - 1) * (not star), others, num_nodes=n), 128)


def loss(name: str, n: int) -> Work:
    """A loss and its gradient, at width 128."""
    u = rows(n, 128)[:, 0] if name == "jensen_shannon" else rows(n, 128)
    flops = {"info_nce": 12, "asp_info_nce": 12, "decoupled_info_nce": 6}.get(name)
    function = jax.value_and_grad(getattr(gcl.losses, name), (0, 1))
    return jitted(function, u, u[::-1], flops=flops and flops * n * n * 128)


def neighbour_loss(n: int) -> Work:
    """A loss with neighbours as positives and hard negatives, and its gradient."""
    graph = gcl.datasets.planted(n, columns=0).graph
    positives, u = gcl.SparseMatrix.from_scipy(graph.adjacency()), rows(n, 128)
    hard = partial(gcl.losses.multi_positive_info_nce, hardness=1.0)
    return jitted(jax.value_and_grad(hard, (0, 1)), u, u[::-1], positives)


def step(name: str, on: str, precision: gcl.devices.Precision = "float32") -> Work:
    """A step inside `fit`, after the first: a preset's on a real graph."""
    graph: Any = data(on).graph
    kind = gcl.methods.named(name)
    recipe = (kind(), kind.optimizer) if on in _SHAPES else gcl.presets.load(name, on)[:2]
    if issubclass(kind, gcl.methods.WholeGraphs):
        inside = graph.adjacency().tocoo()
        kept = np.stack(inside.coords) % 20 + inside.row // 20 * 20
        graph = gcl.Graph.from_edges(kept[0], kept[1], graph.host_features())
        graph = gcl.interop.with_membership(graph, np.arange(graph.num_nodes) // 20)
    method, optimizer = recipe[0].configure(graph).replace(patience=None), recipe[1]
    flops = None if on in _SHAPES else _step_flops(method, graph)
    budget = 6e11 if jax.default_backend() == "cpu" else 1e13  # Of operations in one run.
    steps = 2 if on == "tiny" else int(np.clip(budget / flops, 2, 200)) if flops else 50
    fit = partial(
        gcl.fit, 0, graph, method, optimizer=optimizer, precision=precision, progress=False
    )

    def time_step() -> float:
        times = {}
        fit(steps=1 + steps, callback=lambda step, _: times.update({step: time.perf_counter()}))
        return (times[1 + steps] - times[1]) / steps

    work = Work(partial(fit, steps=1), time_step, flops)
    if on in _SHAPES or precision == "bfloat16" or (name, on) in _TOO_LARGE_FOR_THE_PEER:
        return work
    modes = ("usual",) if name == "dgi" else ("usual", "tuned")
    return work._replace(peer=PeerTask(name, on, graph, modes, precision))


def compare_propagation(on: str, width: int, ready: bool = False) -> Work:
    """`propagation`, beside PyTorch's CSR product."""
    graph = data(on).graph
    return propagation(graph, width, ready, peer=PeerTask(str(width), on, graph, ("tuned",)))


def _step_flops(method: Any, graph: gcl.Graph) -> float | None:
    """Count the dense products, taking the loss's tiles as kept."""
    (n, columns), d = graph.host_features().shape, method.width
    if isinstance(method, gcl.methods.ASP):
        return 30 * n * n * d
    if not isinstance(method, gcl.methods.GCA):
        return None
    first = 0 if isinstance(graph.features, gcl.SparseMatrix) else 16 * n * columns * d
    narrow = min(d, method.head_width + 1)
    return first + 12 * n * (2 * d * d + method.head_width * (d + narrow) + n * narrow)


def whole(name: str, on: str, steps: int | None = None) -> Work:
    """From a graph to embeddings, once, compilation included."""
    graph, method = data(on).graph, gcl.methods.named(name)()
    fit = partial(gcl.fit, jax.random.key(0), graph, method, steps=steps, progress=False)
    return Work(lambda: fit().embed(graph), repeats=0)


def untrained(on: str) -> Work:
    """The embeddings that need no training: an SVD and two hops."""
    graph = data(on).graph
    return Work(lambda: list(gcl.evaluate.baselines(graph)), repeats=0)


def embed(on: str) -> Work:
    """Embedding a graph that the default model has not seen."""
    graph = data(on).graph
    model = gcl.fit(jax.random.key(0), graph, steps=0)
    return Work(lambda: model.embed(graph.replace()))


def parts(on: str, quick: bool) -> Cases:
    """The cases for one generated graph."""
    key = jax.random.key(0)

    def augmentation(name: str, *arguments: Any) -> Work:
        return jitted(getattr(gcl.augment, name), key, data(on).graph, *arguments)

    def host(function: Callable[..., Any], *arguments: Any, **options: Any) -> Work:
        return Work(partial(function, data(on).graph, *arguments), **options)

    def probe() -> Work:
        z = next(gcl.evaluate.baselines(data(on).graph))[1]
        return Work(partial(gcl.evaluate.linear_probe, z, data(on).labels, data(on).splits[0]))

    rated = ("drop_edges", "mask_columns", "drop_entries", "drop_nodes", "walk_subgraph")
    cases: Cases = {"propagation": lambda: propagation(data(on).graph, 128)}
    cases |= {name: partial(augmentation, name, 0.2) for name in rated}
    cases["shuffle_rows"] = partial(augmentation, "shuffle_rows")
    if "sparse" not in on:
        cases["diffuse_features"] = partial(augmentation, "diffuse_features")
    for kind in ("degree", "pagerank", "eigenvector"):
        cases[f"centrality {kind}"] = partial(host, gcl.preprocess.centrality, kind)
    cases["neighbours"] = partial(host, gcl.preprocess.nearest_neighbours, 20, repeats=0)
    names = ("hop", "graphcl") if quick else gcl.methods.BY_NAME
    cases |= {f"step {n}": partial(step, n, on) for n in names if _suits(n, on)}
    cases |= {"fit hop": partial(whole, "hop", on, 2 if quick else None)}
    cases |= {"embed": partial(embed, on), "probe": probe}
    return {f"{name}: {on}": build for name, build in cases.items()}


def _suits(name: str, on: str) -> bool:
    """Leave out the methods that would make wide sparse features dense."""
    return "sparse" not in on or name not in ("graphcl", "infograph", "adgcl")


def real() -> Cases:
    """The cases on the real graphs."""

    def jaccard(ours: bool) -> Work:
        from sklearn.neighbors import kneighbors_graph

        x = data("cora").graph.host_features()
        if ours:
            return Work(partial(gcl.preprocess.nearest_neighbours, x, 70, "jaccard"), repeats=0)
        return Work(partial(kneighbors_graph, x.toarray() != 0, 70, metric="jaccard"), repeats=0)  # type: ignore[union-attr]

    cases: Cases = {}
    for name, graphs in _PEER_STEPS.items():
        cases |= {f"preset step {name}: {on}": partial(step, name, on) for on in graphs}
        for precision in ("mixed", "bfloat16"):
            cases |= {
                f"{precision} step {name}: {on}": partial(step, name, on, precision)
                for on in graphs
            }
    for on in ("amazon-photo", "amazon-computers"):
        for name, ready in (("propagation", False), ("sparse product", True)):
            cases |= {
                f"{name} {w}: {on}": partial(compare_propagation, on, w, ready) for w in (128, 256)
            }
    cases["sparse product 128: million"] = partial(compare_propagation, "million", 128, True)
    cases["jaccard: cora"] = partial(jaccard, True)
    cases["jaccard by scikit-learn: cora"] = partial(jaccard, False)
    for on in (*_PEER_STEPS["gca"], "pubmed"):
        cases[f"fit hop: {on}"] = partial(whole, "hop", on)
        cases[f"no training: {on}"] = partial(untrained, on)
    return cases


def everything(folder: Path, quick: bool) -> Cases:
    """List the cases by name. `folder` is for the files that they write."""
    cases: Cases = {}
    for on in ["tiny"] if quick else list(_SHAPES)[:4]:
        cases |= parts(on, quick)
    pairwise = ("info_nce", "asp_info_nce", "decoupled_info_nce")
    for name in (*pairwise, "jensen_shannon", "bootstrap", "cca", "barlow_twins", "vicreg"):
        cases |= {
            f"{name}: {n} rows": partial(loss, name, n) for n in ([64] if quick else [2000, 16_000])
        }
    for n in [64] if quick else [2000, 16_000]:
        cases[f"neighbours and hard negatives: {n} rows"] = partial(neighbour_loss, n)
    for name in ("ring", "star"):
        cases[f"propagation: {name}"] = partial(
            ring_or_star, name == "star", 99 if quick else 10**5
        )
    cases |= jobs.everything(folder, quick)
    return cases | (real() if os.environ.get("JAXGCL_DATA") and not quick else {})
