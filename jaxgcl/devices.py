"""All that depends on the hardware: tile sizes, layouts, precision and the mesh."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import PyTree

__all__ = ["Precision", "Tuning", "computing", "shard_rows", "tuning"]
AXIS = "nodes"
Precision = Literal["float32", "mixed", "bfloat16"]
DEFAULT_PRECISION: Precision = "float32"  # Of training, on every platform.
# JAX's `default_matmul_precision` holds the precision in force, and is in `jit`'s cache key.
_MATMUL_PRECISIONS: dict[Precision, str] = {
    "float32": "highest",
    "mixed": "default",
    "bfloat16": "BF16_BF16_F32",
}
_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},  # XLA's default uses half of an AVX-512 register.
    # Products go to cuBLAS. XLA can take minutes to compile and compare its own float32 kernels.
    "gpu": {"xla_gpu_enable_triton_gemm": False},
}
_EAGER = jax.extend.core.get_opaque_trace_state()


class Tuning(NamedTuple):
    """Sizes that change speed, and no result beyond rounding."""

    tile: int  # Longest side of a tile of the similarity matrix.
    alignment: int  # A tile's side is a multiple of this.
    working_bytes: int  # For tiles kept for the backward pass, and for a block being propagated.
    block: int  # Rows of a sparse layout that one pass of the loop sums.
    density: float  # Features with a larger share of non-zeros are multiplied densely.
    width_alignment: int = 1  # In reduced precision, a layer pads its input to a multiple of this.
    use_fused_loss: bool = False  # In reduced precision on a Hopper GPU, for widths up to 256.
    use_dense_filter: bool = False  # The graph filter's products as dense tiles on the device.


# The CPU's sizes and the GPU's tile are measured. The rest follow documented memory layouts.
TUNINGS = {
    "cpu": Tuning(tile=1024, alignment=16, working_bytes=2**28, block=4096, density=0.12),
    "gpu": Tuning(
        tile=8192, alignment=128, working_bytes=2**32, block=2**20, density=0.02, width_alignment=8
    ),
    "tpu": Tuning(
        tile=4096,
        alignment=128,
        working_bytes=2**29,
        block=2**14,
        density=0.005,
        width_alignment=128,
    ),
}


def tuning() -> Tuning:
    """Return the sizes for the default backend."""
    return TUNINGS.get(jax.default_backend(), TUNINGS["gpu"])


class CompiledFunction:
    """`jax.jit` with the backend's compiler options, for a function that only the host calls."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.__wrapped__, self._options = function, options

    def __call__(self, *arguments: Any) -> Any:
        return self.jitted(*arguments)

    @functools.cached_property
    def jitted(self) -> Any:
        """The jitted function. Asking for the backend must wait until after the import."""
        compiler = _COMPILER_OPTIONS.get(jax.default_backend())
        return jax.jit(self.__wrapped__, compiler_options=compiler, **self._options)


@functools.cache
def jit_full_precision[**P, R](
    function: Callable[P, R], static: tuple[str, ...] = ()
) -> Callable[P, R]:
    """Jit `function` with products in full float32, whatever `computing` has set.

    A call from the host also gets the backend's compiler options. `static` names arguments.
    """
    nested = jax.jit(function, static_argnames=static)
    outermost = CompiledFunction(function, static_argnames=static)

    @functools.wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        is_nested = is_traced((args, kwargs)) or jax.extend.core.get_opaque_trace_state() != _EAGER
        with computing():
            return (nested if is_nested else outermost.jitted)(*args, **kwargs)

    return call_function


def is_traced(tree: PyTree) -> bool:
    """Return whether a leaf of `tree` is a tracer of a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_symbolic(*arrays: jax.Array) -> bool:
    """Return whether an array has a symbolic dimension, as under `jax.export`."""
    return any(jax.export.is_symbolic_dim(size) for x in arrays for size in x.shape)


def allow_explicit_axes[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Let the compiler partition `function` over explicit mesh axes, and replicate its result."""

    @functools.wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}
        meshes = (jax.typeof(x).sharding.mesh for x in arrays.values())
        mesh = next((m for m in meshes if m.explicit_axes), None)
        if mesh is None or jax.sharding.get_abstract_mesh().auto_axes == mesh.axis_names:
            return function(*args, **kwargs)

        def call_with_arrays(arrays: dict[int, jax.Array]) -> R:
            args, kwargs = jax.tree.unflatten(
                structure, (arrays.get(i, x) for i, x in enumerate(leaves))
            )
            return function(*args, **kwargs)

        options = {"axes": mesh.explicit_axes, "out_sharding": NamedSharding(mesh, PartitionSpec())}
        return jax.sharding.auto_axes(call_with_arrays, **options)(arrays)

    return call_function


def get_compute_capability() -> int | None:
    """Return the major compute capability of an NVIDIA GPU, or None on any other backend."""
    if jax.default_backend() != "gpu":
        return None
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else None


@contextlib.contextmanager
def computing(precision: Precision = "float32", mesh: Mesh | None = None) -> Iterator[None]:
    """Set the precision of products, and the devices that share the nodes, within a block.

    Sums, parameters and sparse products stay in float32 at every precision.

    Args:
        precision: `"mixed"` computes the InfoNCE losses from centered 16-bit operands, and other
            dense products in the platform's fast format: TensorFloat-32 on a GPU, bfloat16 on a
            TPU, and float32 on a CPU. `"bfloat16"` uses that dtype for both on an accelerator.
        mesh: A mesh of any shape. Nodes are split over all of its devices.
    """
    if precision not in _MATMUL_PRECISIONS:
        raise ValueError(f"`precision` is {precision!r}. Use 'float32', 'mixed' or 'bfloat16'.")
    if precision == "bfloat16" and (get_compute_capability() or 8) < 8:
        device = jax.local_devices()[0]
        raise ValueError(f"A {device.device_kind} cannot multiply in bfloat16. Use 'mixed'.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_matmul_precision(_MATMUL_PRECISIONS[precision]))
        if mesh is not None:
            stack.enter_context(jax.set_mesh(_flatten_mesh(mesh)))
        yield


def get_precision() -> Precision:
    """Return the precision that `computing` has set, or `"float32"` outside it."""
    names = {value: name for name, value in _MATMUL_PRECISIONS.items()}
    return names.get(jax.default_matmul_precision.value, "float32")


def get_operand_dtype() -> DTypeLike | None:
    """Return the dtype to which the InfoNCE losses round their operands, or None in float32."""
    if (precision := get_precision()) == "float32":
        return None
    # Float16 has three more bits, and a GPU multiplies it as fast.
    return jnp.float16 if (precision, jax.default_backend()) == ("mixed", "gpu") else jnp.bfloat16


def cast_operand(x: jax.Array) -> jax.Array:
    """Store an operand of `matmul` at the precision in force, and in the layout that it has now.

    XLA's fastest CPU products, and its only bfloat16 ones, need operands that are not transposed.
    The barrier keeps it from folding a transpose back into the product.
    """
    is_rounded = get_precision() == "bfloat16"
    return jax.lax.optimization_barrier(x.astype(jnp.bfloat16) if is_rounded else x)


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiply in full float32, which a GPU would not, unless the precision is `"bfloat16"`."""
    precision = None if get_precision() == "bfloat16" else "highest"
    sums = jnp.promote_types(a.dtype, jnp.float32)
    return jnp.matmul(a, b, precision=precision, preferred_element_type=sums)


def unify_varying_axes[T](tree: T) -> T:
    """Inside a caller's `shard_map`, give all arrays one type: varying wherever any of them is."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    never = jnp.stack([jnp.zeros_like(x, bool, shape=()) for x in jax.tree.leaves(tree)]).any()
    return jax.tree.map(lambda x: x + never, tree)


def count_shards() -> int:
    """Count the devices that share the nodes in the code being traced."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[AXIS] if AXIS in mesh.auto_axes else 1


def shard_rows(x: jax.Array) -> jax.Array:
    """Split the rows of `x` over the mesh, if there is one."""
    return x if count_shards() == 1 else jax.lax.with_sharding_constraint(x, PartitionSpec(AXIS))


def get_key_data(x: PyTree) -> Any:
    """Return a random key's integers, which NumPy can hold. Anything else stays as it is."""
    is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(x) if is_key else x


def wrap_key_data(x: jax.Array, like: jax.Array) -> Any:
    """Undo `get_key_data`."""
    return (
        x
        if get_key_data(like) is like
        else jax.random.wrap_key_data(x, impl=jax.random.key_impl(like))
    )


def shard_tree[T](tree: T, mesh: Mesh | None, *, split_rows: bool = False) -> T:
    """Put on the devices a pytree of which every process holds the same copy.

    With `split_rows`, each device gets its shard of every matrix whose rows divide evenly.
    """
    if mesh is None:
        return jax.device_put(tree)

    def shard_leaf(leaf: jax.Array) -> jax.Array:
        x = np.asarray(get_key_data(leaf))
        split = split_rows and x.ndim == 2 and x.dtype.kind == "f" and len(x) % mesh.size == 0
        sharding = NamedSharding(
            _flatten_mesh(mesh), PartitionSpec(AXIS) if split else PartitionSpec()
        )
        return wrap_key_data(jax.make_array_from_callback(x.shape, sharding, x.__getitem__), leaf)

    return jax.tree.map(shard_leaf, tree)


def broadcast_floats[T](tree: T) -> T:
    """Give every process the first one's float32 arrays, since a GPU sums in no fixed order."""
    if jax.process_count() == 1:
        return tree

    def broadcast_leaf(x: object) -> object:
        is_shared = isinstance(x, np.ndarray) and x.dtype == np.float32 and x.size
        return multihost_utils.broadcast_one_to_all(x) if is_shared else x

    return jax.tree.map(broadcast_leaf, tree)


def replicate_tree[T](tree: T) -> T:
    """Ask for a whole copy of every array on each device of the mesh, if there is one."""
    return tree if count_shards() == 1 else jax.lax.with_sharding_constraint(tree, PartitionSpec())


def _flatten_mesh(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices.ravel(), (AXIS,), axis_types=(AxisType.Auto,))
