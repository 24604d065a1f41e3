"""The sparse product as a JAX primitive: its derivatives, its batching and its sharding.

JAX cannot transpose a loop whose length depends on the data. The primitive is linear in x, and in
the values and the diagonal together. An empty diagonal stands for none.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Float

from jaxgcl import devices
from jaxgcl.ops.sparse_matmul.gather_scatter import add_product
from jaxgcl.ops.sparse_matmul.pattern import GROUP_SIZE, Pattern

_PRIMITIVE = Primitive("sparse_matmul")


@devices.allow_explicit_axes
@jax.jit
def multiply_sparse(
    pattern: Pattern,
    values: Float[Array, " entries"],
    x: Float[Array, "columns width"],
    diagonal: Float[Array, " rows"] | None = None,
) -> Float[Array, "rows width"]:
    """Multiply a sparse matrix, plus a diagonal one, by x, without an array of entries × width.

    It has derivatives of any order, in both modes. The backward pass is the same product over the
    transposed layout.
    """
    if x.ndim != 2 or x.shape[0] != pattern.shape[1]:
        raise ValueError(f"Cannot multiply matrices of shapes {pattern.shape} and {x.shape}.")
    dtype = jnp.result_type(values, x, float)
    x, values = x.astype(dtype), values.astype(dtype)
    diagonal = jnp.zeros(0, dtype) if diagonal is None else diagonal.astype(dtype)
    if values.size == 0 or x.size == 0:
        return _multiply_diagonal(pattern, x, diagonal)
    if devices.is_symbolic(x, values):  # Blocks need static sizes. This holds entries × width.
        total = _multiply_diagonal(pattern, x, diagonal)
        return total.at[pattern.rows].add(values[:, None] * x[pattern.columns])
    return _bind(*devices.unify_varying_axes((x, values, diagonal, pattern)))


def _bind(x: Array, values: Array, diagonal: Array, pattern: Pattern) -> Array:
    indices, structure = jax.tree.flatten(pattern)
    return _PRIMITIVE.bind(x, values, diagonal, *indices, structure=structure)


def _multiply_diagonal(pattern: Pattern, x: Array, diagonal: Array) -> Array:
    if diagonal.size == 0:
        return jnp.zeros_like(x, shape=(pattern.shape[0], x.shape[1]))
    return diagonal[:, None] * x


def _multiply(
    platform: str, x: Array, values: Array, diagonal: Array, *indices: Array, structure: PyTreeDef
) -> Array:
    def multiply_local(x: Array, matrix: tuple[Pattern, Array, Array]) -> Array:
        pattern, values, diagonal = matrix
        # Summing onto the diagonal's part saves two passes over memory.
        return add_product(platform, pattern, values, x, _multiply_diagonal(pattern, x, diagonal))

    pattern = structure.unflatten(indices)
    if (shard_count := devices.count_shards()) == 1:
        return multiply_local(x, (pattern, values, diagonal))
    sharded = PartitionSpec(devices.AXIS)

    # Devices exchange their rows for columns, so that none ever holds more than its shard.
    # Left to the compiler, the exchange would reach the dense layers, which would hold all rows.
    @jax.shard_map(in_specs=(sharded, PartitionSpec()), out_specs=sharded, check_vma=False)
    def multiply_shard(rows: Array, matrix: tuple[Pattern, Array, Array]) -> Array:
        columns = jax.lax.all_to_all(rows, devices.AXIS, 1, 0, tiled=True)[: len(x)]
        y = multiply_local(columns, matrix)
        y = jnp.pad(y, ((0, -len(y) % shard_count), (0, 0)))
        return jax.lax.all_to_all(y, devices.AXIS, 0, 1, tiled=True)

    padded = jnp.pad(x, [(0, -size % shard_count) for size in x.shape])
    return multiply_shard(padded, (pattern, values, diagonal))[: pattern.shape[0], : x.shape[1]]


def _infer_type(x: ShapedArray, *operands: ShapedArray, structure: PyTreeDef) -> ShapedArray:
    row_count = structure.unflatten(operands[2:]).shape[0]
    return x.update(shape=(row_count, x.shape[1]), weak_type=False)


def _compute_jvp(
    operands: Sequence[Array], tangents: Sequence[Array], *, structure: PyTreeDef
) -> tuple[Array, Array]:
    bind, terms = functools.partial(_PRIMITIVE.bind, structure=structure), []
    if not isinstance(tangents[0], ad.Zero):
        terms.append(bind(tangents[0], *operands[1:]))
    if not all(isinstance(tangent, ad.Zero) for tangent in tangents[1:3]):
        terms.append(bind(operands[0], *map(ad.instantiate_zeros, tangents[1:3]), *operands[3:]))
    return bind(*operands), functools.reduce(jnp.add, terms)


def _transpose(
    cotangent: Array,
    x: Array,
    values: Array,
    diagonal: Array,
    *indices: Array,
    structure: PyTreeDef,
) -> list[Array | None]:
    cotangent, pattern = ad.instantiate_zeros(cotangent), structure.unflatten(indices)
    gradients: list[Array | None] = [None] * (3 + len(indices))
    if ad.is_undefined_primal(x):
        gradients[0] = _bind(cotangent, values, diagonal, pattern.transpose())
    if ad.is_undefined_primal(values):
        gradients[1] = jax.lax.map(
            lambda entry: jnp.sum(cotangent[entry[0]] * x[entry[1]]),
            (pattern.rows, pattern.columns),
            batch_size=devices.tuning().block * GROUP_SIZE,
        )
    if ad.is_undefined_primal(diagonal) and diagonal.aval.size:
        gradients[2] = jnp.sum(cotangent * x, 1)
    return gradients


def _batch(
    axis_data: object,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    structure: PyTreeDef,
) -> tuple[Array, int | None]:
    bind = functools.partial(_PRIMITIVE.bind, structure=structure)
    batched = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    if not batched:
        return bind(*operands), None
    if batched.keys() == {0}:  # One matrix serves the whole batch, side by side.
        x = batched[0].swapaxes(0, 1)
        return bind(x.reshape(len(x), -1), *operands[1:]).reshape(-1, *x.shape[1:]), 1
    return jax.lax.map(
        lambda item: bind(*map(item.get, range(len(axes)), operands, strict=True)), batched
    ), 0


def _evaluate(*operands: Array, structure: PyTreeDef) -> Array:
    with jax.disable_jit(False):
        return _bind_jitted(*operands, structure=structure)


_bind_jitted = jax.jit(_PRIMITIVE.bind, static_argnames="structure")
_PRIMITIVE.def_impl(_evaluate)
_PRIMITIVE.def_abstract_eval(_infer_type)
for _platform in ("cpu", "tpu", None):  # None registers the rule for every other platform.
    _rule = mlir.lower_fun(functools.partial(_multiply, _platform or "gpu"), multiple_results=False)
    mlir.register_lowering(_PRIMITIVE, _rule, _platform)
ad.primitive_jvps[_PRIMITIVE] = _compute_jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.fancy_primitive_batchers[_PRIMITIVE] = _batch
