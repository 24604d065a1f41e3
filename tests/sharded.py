"""Run by test_sharding.py in processes of their own, since devices are fixed when JAX starts."""

import json
import os
import re
import signal
import sys

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose

import jaxgcl as gcl
from jaxgcl import devices, training

if __name__ == "__main__" and sys.argv[1:]:
    jax.distributed.initialize(
        sys.argv[1],
        num_processes=2,
        process_id=int(sys.argv[2]),
        coordinator_bind_address=sys.argv[1],
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=10,
        shutdown_timeout_seconds=10,
    )
elif __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)

KEY = jax.random.key(0)
GCA = gcl.gca(width=16, hidden=(16,), head_width=8, training="exact")


def graph():
    rng = np.random.default_rng(0)
    edges = rng.integers(203, size=(2, 700))
    return gcl.Graph.from_edges(*edges, rng.normal(size=(203, 12)), pad_to=203)


def mesh_of(count):
    return Mesh(np.array(jax.devices()[:count]), "x")


def compare(method, meshes):
    data = method.prepare(method.calibrate(graph()), graph())
    params, state = jax.device_get(jax.jit(method.init)(KEY, data))

    def evaluate(params, data):
        return devices.replicate_tree(
            jax.value_and_grad(method.loss, has_aux=True)(params, state, jax.random.key(0), data)
        )

    expected = jax.jit(evaluate)(params, data)
    for mesh in meshes:
        placed = devices.shard_tree(data, mesh, split_rows=True)
        with devices.computing(mesh=mesh):
            actual = jax.jit(evaluate)(params, placed)
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-6), actual, expected)


def parts():
    """The parts work inside a caller's own `shard_map`, and `log_partition` over a mesh."""

    def loss(x, weights, graph):
        h = gcl.diffuse(graph.replace(weights=weights), gcl.propagate(graph, x), hops=3)
        below = gcl.losses.log_partition(
            h[:50], graph.features, skip_own=True, weights=x[:, 0] ** 2
        )
        return gcl.losses.info_nce(h, graph.features) + below.mean()

    def mapped(xs, weights, graph):
        return jax.vmap(loss, (0, None, None))(xs, weights, graph)

    def run(function):
        total = jax.value_and_grad(lambda *arguments: function(*arguments).sum(), (0, 1))
        xs = np.random.default_rng(0).normal(size=(2, 203, 12)).astype(np.float32)
        return jax.device_get(jax.jit(total)(xs, *jax.device_get((whole.weights, whole))))

    whole, specs = graph(), (PartitionSpec("x"), PartitionSpec(), PartitionSpec())
    expected = run(mapped)
    results = [run(jax.shard_map(mapped, mesh=mesh_of(2), in_specs=specs, out_specs=specs[0]))]
    with devices.computing(mesh=mesh_of(3)):
        results.append(run(mapped))
    for actual in results:
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-6), actual, expected)


def compare_mixed_ring():
    """Each step of the ring centers its own shards."""
    rng = np.random.default_rng(0)
    u, v = np.float32(rng.normal(size=64) + 3e-3 * rng.normal(size=(2, 203, 64)))
    compute_gradient = jax.jit(jax.grad(gcl.losses.info_nce))
    expected = np.asarray(compute_gradient(u, v))
    with devices.computing("mixed", mesh_of(4)):
        error = np.linalg.norm(np.asarray(compute_gradient(u, v)) - expected)
    assert 0 < error < 1e-2 * np.linalg.norm(expected)


def simulated():
    parts()
    compare_mixed_ring()
    compare(GCA, [mesh_of(3), mesh_of(4), mesh_of(8)])
    compare(gcl.asp(width=8, neighbours=3).configure(graph()), [mesh_of(4)])
    compare(GCA.replace(training="minibatch", batch_size=30, fanouts=(3, 2)), [mesh_of(4)])
    hop, grid = gcl.hop(width=16, batch_size=50), jax.make_mesh((2, 4), ("a", "b"))
    z = [gcl.fit(KEY, graph(), hop, steps=5, mesh=m).embed(graph()) for m in (None, grid)]
    assert_allclose(*z, atol=1e-4)

    # The compiler counts a loop's body once, so give each device a single block.
    devices.TUNINGS["cpu"] = devices.TUNINGS["cpu"]._replace(tile=4096)
    large, costs = gcl.datasets.planted(4096).graph, []
    method = gcl.gca(training="exact", width=64, hidden=(128,), head_width=64)
    data = method.prepare(method.calibrate(large), large)
    start = jax.eval_shape(training.init, method, method.optimizer, KEY, data)
    for count in (2, 4, 8):
        placed = devices.shard_tree(data, mesh_of(count), split_rows=True)
        with devices.computing(mesh=mesh_of(count)):
            arguments = method, method.optimizer, start, jax.random.key(0), placed, 1
            compiled = jax.jit(training.run).lower(*arguments).compile()
            exported = jax.export.export(jax.jit(training.run), platforms=["tpu"])(*arguments)
        assert exported.nr_devices == count
        # No device gathers or sums a matrix with a row for every node.
        assert not re.search(r"f32\[4096,\d+\].* all-(gather|reduce)\(", compiled.as_text())
        costs.append(
            (compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes)
        )
    print(costs)
    assert (np.diff(costs, axis=0) < 0).all()


def host(index, checkpoint, role):
    def report(step, loss):
        print(f"step {step}", file=sys.stderr)
        if role == "dies" and step > 8:
            os.kill(os.getpid(), signal.SIGKILL)

    if role == "compares":
        compare(GCA, [mesh_of(2)])
    options = {"checkpoint": checkpoint, "checkpoint_seconds": 0, "callback": report}
    model = gcl.fit(jax.random.key(0), graph(), GCA, steps=30, mesh=mesh_of(2), **options)
    gcl.save(f"{checkpoint}.model{index}", model)
    print(json.dumps(model.losses.tolist()))


if __name__ == "__main__":
    host(*sys.argv[2:]) if sys.argv[1:] else simulated()
