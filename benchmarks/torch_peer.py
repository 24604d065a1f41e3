"""The PyTorch peer: one training step, written from the papers. `python -m benchmarks` runs it.

It needs torch, torch_geometric and scikit-learn, and is best kept in an environment of its own.

usual: PyTorch Geometric message passing and dense similarity matrices, as the authors train.
tuned: what a PyTorch expert would do next: CSR products, sparse features where they are sparse,
       each similarity matrix computed once, and torch.compile on the loss.
In "mixed" precision, products use TF32, and the similarity matrices bfloat16 operands.

For each line "TASK MODE PRECISION STEPS" on standard input, it prints a JSON list with the seconds
of each step. TASK is gca, asp, dgi, or a width at which to time propagation.
"""

import argparse
import functools
import json
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from sklearn.neighbors import kneighbors_graph
from torch import Tensor, nn
from torch_geometric.nn import DeepGraphInfomax, GCNConv, Sequential
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import scatter

# width, projection width, edge drop rates, feature mask rates, temperature
GCA = {
    "cora": (128, 128, (0.2, 0.4), (0.3, 0.4), 0.4),
    "pubmed": (256, 256, (0.4, 0.1), (0.0, 0.2), 0.7),
    "amazon-photo": (256, 64, (0.3, 0.5), (0.1, 0.1), 0.3),
    "amazon-computers": (128, 128, (0.6, 0.3), (0.2, 0.3), 0.2),
    "coauthor-cs": (256, 256, (0.3, 0.2), (0.3, 0.4), 0.4),
    "coauthor-physics": (128, 64, (0.4, 0.1), (0.1, 0.4), 0.5),
}
Operator = Callable[[Tensor], Tensor]
SIMILARITY_DTYPE = torch.float32


class CsrProduct(torch.autograd.Function):
    """A @ x with the transpose of A held ready for the backward pass."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, transposed: Tensor, x: Tensor) -> Tensor:
        ctx.transposed = transposed
        return matrix @ x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.transposed @ grad.contiguous()


class Pattern:
    """A fixed sparsity pattern, sorted once in both directions."""

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None:
        self.sides = []
        for r, c, size in ((rows, columns, shape), (columns, rows, shape[::-1])):
            order = torch.argsort(r * size[1] + c)
            pointers = F.pad(torch.bincount(r, minlength=size[0]).cumsum(0), (1, 0))
            self.sides.append((pointers.int(), c[order].int(), order, size))

    def operator(self, values: Tensor) -> Operator:
        pair = [
            torch.sparse_csr_tensor(p, c, values[order], size) for p, c, order, size in self.sides
        ]
        return lambda x: CsrProduct.apply(*pair, x)


def propagation(edges: Tensor, n: int, tuned: bool) -> Callable[[Tensor], Operator]:
    """Maps a mask of kept edges to the normalised operator S of that view."""
    source, target = torch.cat([edges, torch.arange(n, device=edges.device).expand(2, n)], 1)
    pattern = Pattern(target, source, (n, n))

    def fast(keep: Tensor) -> Operator:
        weight = F.pad(keep.float(), (0, n), value=1.0)
        scale = scatter(weight, target, dim_size=n).rsqrt()
        return pattern.operator(scale[source] * weight * scale[target])

    def usual(keep: Tensor) -> Operator:
        (s, t), weight = gcn_norm(edges[:, keep], num_nodes=n)
        return lambda x: scatter(x.index_select(0, s) * weight[:, None], t, dim_size=n)

    return fast if tuned else usual


def drop_scores(weights: Tensor) -> Tensor:
    logs = weights.clamp(min=1e-8).log()
    return (logs.max() - logs) / (logs.max() - logs.mean())


def keep(scores: Tensor, rate: float) -> Tensor:
    return torch.rand_like(scores) >= (scores * rate).clamp(max=0.7)


def kernel(u: Tensor, v: Tensor, temperature: float) -> Tensor:
    u, v = (F.normalize(x).to(SIMILARITY_DTYPE) for x in (u, v))
    return torch.exp((u @ v.T).float() / temperature)


def gca_loss_usual(u: Tensor, v: Tensor, temperature: float) -> Tensor:
    total = 0.0
    for a, b in ((u, v), (v, u)):
        same, cross = kernel(a, a, temperature), kernel(a, b, temperature)
        total = total - torch.log(cross.diag() / (cross.sum(1) + same.sum(1) - same.diag())).mean()
    return total / 2


def others(u: Tensor, temperature: float) -> Tensor:
    return kernel(u, u, temperature).sum(1) - torch.exp(
        F.normalize(u).square().sum(1) / temperature
    )


def gca_loss_tuned(u: Tensor, v: Tensor, temperature: float) -> Tensor:
    cross = kernel(u, v, temperature)
    logs = (cross.sum(1) + others(u, temperature)).log() + (
        cross.sum(0) + others(v, temperature)
    ).log()
    return logs.mean() / 2 - F.cosine_similarity(u, v).mean() / temperature


def asp_loss_usual(views: list[Tensor], temperature: float) -> Tensor:
    total = 0.0
    for i, j in ((0, 1), (2, 3), (0, 2)):
        cross = kernel(views[i], views[j], temperature)
        same = [kernel(views[k], views[k], temperature) for k in (i, j)]
        below = cross.sum(1) + sum(s.sum(1) - s.diag() for s in same)
        total = total - torch.log(cross.diag() / below).mean()
    return total


def asp_loss_tuned(views: list[Tensor], temperature: float) -> Tensor:
    same, total = [others(view, temperature) for view in views], 0.0
    for i, j in ((0, 1), (2, 3), (0, 2)):
        below = kernel(views[i], views[j], temperature).sum(1) + same[i] + same[j]
        total = total + (below.log() - F.cosine_similarity(views[i], views[j]) / temperature).mean()
    return total


def gca(name: str, x: Tensor, edges: Tensor, tuned: bool) -> tuple[nn.Module, Callable[[], Tensor]]:
    width, projection, edge_rates, feature_rates, temperature = GCA[name]
    n, f = x.shape
    first, second = nn.Linear(f, 2 * width), nn.Linear(2 * width, width)
    head = nn.Sequential(nn.Linear(width, projection), nn.ELU(), nn.Linear(projection, width))
    degree = torch.bincount(edges[1], minlength=n).float()
    edge_scores, feature_scores = (
        drop_scores(degree[edges[1]]),
        drop_scores((x != 0).float().T @ degree),
    )
    view = propagation(edges, n, tuned)
    objective = torch.compile(gca_loss_tuned) if tuned else gca_loss_usual
    sparse = tuned and (x != 0).float().mean() < 0.05
    times_x = Pattern(*x.nonzero().T, (n, f)).operator(x[x != 0]) if sparse else lambda w: x @ w

    def encode(edge_rate: float, feature_rate: float) -> Tensor:
        spread, mask = view(keep(edge_scores, edge_rate)), keep(feature_scores, feature_rate)
        h = times_x((first.weight * mask).T.contiguous()) if tuned else (x * mask) @ first.weight.T
        h = F.relu(spread(h) + first.bias)
        return head(F.relu(spread(h @ second.weight.T) + second.bias))

    def loss() -> Tensor:
        return objective(*map(encode, edge_rates, feature_rates), temperature)

    return nn.ModuleList([first, second, head]), loss


def asp(name: str, x: Tensor, edges: Tensor, tuned: bool) -> tuple[nn.Module, Callable[[], Tensor]]:
    """The authors' Cora settings: 70 Jaccard neighbours, 2 and 10 hops, width 256, dropout 0.6."""
    n, f = x.shape
    near = kneighbors_graph((x != 0).cpu().numpy(), 70, metric="jaccard").tocoo()
    neighbors = torch.tensor(np.stack([near.row, near.col]), dtype=torch.long, device=x.device)
    layers = nn.ModuleList(nn.Linear(f, 256) for _ in range(3))
    views = propagation(edges, n, tuned), propagation(neighbors, n, tuned)
    objective = torch.compile(asp_loss_tuned) if tuned else asp_loss_usual
    pattern, values = Pattern(*x.nonzero().T, (n, f)), x[x != 0]

    def encode(layer: nn.Linear, spread: Operator, hops: int) -> Tensor:
        if tuned:
            h = pattern.operator(F.dropout(values, 0.6))(layer.weight.T.contiguous()) + layer.bias
        else:
            h = layer(F.dropout(x, 0.6))
        for _ in range(hops):
            h = spread(h)
        return h

    def loss() -> Tensor:
        graph = views[0](torch.rand(edges.shape[1], device=x.device) >= 0.1)
        knn = views[1](torch.rand(neighbors.shape[1], device=x.device) >= 0.2)
        mixed = encode(layers[2], graph, 2) + encode(layers[2], knn, 1)
        plain = [encode(layer, graph, hops) for layer, hops in zip(layers, (2, 10, 2), strict=True)]
        return objective([*plain, mixed], 1.2)

    return layers, loss


def dgi(name: str, x: Tensor, edges: Tensor, tuned: bool) -> tuple[nn.Module, Callable[[], Tensor]]:
    """PyTorch Geometric's DeepGraphInfomax, with one cached GCN layer of width 512."""
    layers = [(GCNConv(x.shape[1], 512, cached=True), "x, edges -> x"), nn.PReLU()]
    model = DeepGraphInfomax(
        512,
        Sequential("x, edges", layers),
        summary=lambda z, *_: z.mean(0).sigmoid(),
        corruption=lambda x, edges: (x[torch.randperm(len(x), device=x.device)], edges),
    )
    return model, lambda: model.loss(*model(x, edges))


def training_step(
    method: str, dataset: str, mode: str, x: Tensor, edges: Tensor
) -> Callable[[], float]:
    build = {"gca": gca, "asp": asp, "dgi": dgi}[method]
    model, loss = build(dataset, x, edges, mode == "tuned")
    optimizer = torch.optim.Adam(model.to(x.device).parameters(), 1e-3, weight_decay=1e-5)

    def step() -> float:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return value.item()  # Waits for the device.

    return step


def propagation_step(width: int, n: int, edges: Tensor) -> Callable[[], float]:
    """S x and its backward pass, as two CSR products with S held ready."""
    spread = propagation(edges, n, tuned=True)(torch.ones_like(edges[0], dtype=torch.bool))
    x, g = torch.randn(2, n, width, device=edges.device)
    x.requires_grad_()
    return lambda: torch.autograd.grad(spread(x), x, g)[0][0, 0].item()


def main() -> None:
    global SIMILARITY_DTYPE
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("directory", help="holds features.npz and adjacency.npz")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    features = sp.load_npz(f"{args.directory}/features.npz")
    adjacency = sp.load_npz(f"{args.directory}/adjacency.npz")
    x = F.normalize(torch.tensor(features.toarray(), device=args.device), p=1)
    edges = torch.tensor(np.stack(adjacency.nonzero()), dtype=torch.long, device=args.device)

    @functools.cache
    def build_step(task: str, mode: str) -> Callable[[], float]:
        if task.isdigit():
            return propagation_step(int(task), len(x), edges)
        return training_step(task, args.dataset, mode, x, edges)

    for line in sys.stdin:
        task, mode, precision, step_count = line.split()
        SIMILARITY_DTYPE = torch.bfloat16 if precision == "mixed" else torch.float32
        torch.backends.cuda.matmul.allow_tf32 = precision == "mixed"
        step, seconds = build_step(task, mode), []
        for _ in range(int(step_count)):
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
        torch.cuda.empty_cache()
        print(json.dumps(seconds), flush=True)


if __name__ == "__main__":
    main()
