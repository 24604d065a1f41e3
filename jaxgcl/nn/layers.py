"""Pieces that encoders and heads share."""

import functools
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxgcl import devices
from jaxgcl.ops.sparse_matmul import Features, SparseMatrix

Activation = Literal["relu", "prelu", "rrelu", "elu"]
_MAX_ITERATIONS = 32  # Of the Newton-Schulz iteration.
_multiply = functools.partial(jnp.matmul, precision="highest")


def activate(name: Activation, x: Array) -> Array:
    """Apply an activation inside a compact Flax module. RReLU has its mean slope throughout."""
    if name == "prelu":
        return nn.PReLU(negative_slope_init=0.25)(x)
    if name == "rrelu":
        return nn.leaky_relu(x, (1 / 8 + 1 / 3) / 2)
    return {"relu": nn.relu, "elu": nn.elu}[name](x)


class Bias(nn.Module):
    """A learned row that starts at zero."""

    @nn.compact
    def __call__(self, width: int) -> Array:
        return self.param("bias", nn.initializers.zeros, (width,))[None]


class Linear(nn.Module):
    """`x W + b` for dense or sparse x, with Glorot weights and a zero bias."""

    width: int
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Features) -> Float[Array, "nodes width"]:
        kernel = self.param("kernel", nn.initializers.glorot_uniform(), (x.shape[1], self.width))
        y = multiply_aligned(x, kernel)
        if self.use_bias:
            y += jax.lax.broadcast_to_rank(
                self.param("bias", nn.initializers.zeros, (self.width,)), y.ndim
            )
        return devices.shard_rows(y)


class Head(nn.Module):
    """A projection head, Linear-activation-Linear, that feeds a loss.

    Weights and biases start uniform in ±1/√fan-in, since with zero biases training can collapse.

    Attributes:
        hidden: The width between the two layers.
        width: The output width.
        activation: The activation between them.
        cosines_only: Allow a narrower output with exactly the same inner products between rows,
            and the same gradient. Outputs span only `hidden + 1` dimensions.
    """

    hidden: int
    width: int
    activation: Activation = "elu"
    cosines_only: bool = False

    @nn.compact
    def __call__(self, h: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        def init(key: PRNGKeyArray, inputs: int, outputs: int) -> Array:
            # The last row is the bias.
            return jax.random.uniform(key, (inputs + 1, outputs), minval=-1) / inputs**0.5

        first = self.param("first", init, h.shape[-1], self.hidden)
        second = self.param("second", init, self.hidden, self.width)
        # In mixed precision the loss is cheap, and the narrower width would be unaligned.
        is_narrowed = self.cosines_only and devices.get_precision() != "mixed"
        if is_narrowed and self.hidden + 1 < self.width:
            second = _narrow_rows(jnp.asarray(second))
        return _apply_affine(activate(self.activation, _apply_affine(h, first)), second)


def multiply_aligned(x: Array | SparseMatrix, kernel: Array) -> Array:
    """Compute `x @ kernel`. Matrix units are slow on a width that is not aligned."""
    padding = 0, -len(kernel) % devices.tuning().width_alignment
    if padding[1] and devices.get_precision() != "float32" and not isinstance(x, SparseMatrix):
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [padding])
        kernel = jnp.pad(kernel, (padding, (0, 0)))
    return x @ kernel


def _apply_affine(x: Array, weights: Array) -> Array:
    """Compute `x @ weights[:-1] + weights[-1]`.

    A head's rows start nearly equal, and bfloat16 would erase their differences. In that dtype,
    the mean row is multiplied apart, in full precision.
    """
    kernel, bias = weights[:-1], weights[-1]
    if devices.get_operand_dtype() == jnp.bfloat16:
        mean = jax.lax.stop_gradient(x.reshape(-1, x.shape[-1]).mean(0))
        x = x - jax.lax.broadcast_to_rank(mean, x.ndim)
        bias = bias + jnp.sum(mean[:, None] * kernel, 0)
    return multiply_aligned(x, kernel) + jax.lax.broadcast_to_rank(bias, x.ndim)


@jax.custom_jvp
def _narrow_rows(rows: Array) -> Array:
    """Return `rows` in an orthonormal basis of their span, which keeps their inner products."""
    return _multiply(rows, _orthonormalize_rows(rows, True).T)


@_narrow_rows.defjvp
def _compute_narrowed_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # A change of basis changes no inner product, so only higher derivatives differentiate it.
    basis = _orthonormalize_rows(primals[0], True).T
    return _multiply(primals[0], basis), _multiply(tangents[0], basis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _orthonormalize_rows(rows: Array, stop_early: bool) -> Array:
    """Find orthonormal rows of the same span by Newton-Schulz iteration, in about ten rounds.

    It needs only products. LAPACK's QR would wake threads that compete with XLA's for the step.
    """

    def iterate(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, _, x = carry
        error = jnp.eye(len(x), dtype=x.dtype) - _multiply(x, x.T)
        return count + 1, jnp.abs(error).max(), x + _multiply(error, x) / 2

    def is_unfinished(carry: tuple[Array, Array, Array]) -> Array:
        # A round squares the error. Directions too short to converge add nothing to a cosine.
        return (carry[0] < _MAX_ITERATIONS) & (carry[1] > 1e-5)

    max_singular_value = jnp.sqrt(jnp.abs(_multiply(rows, rows.T)).sum(1).max() + 1e-30)
    initial = jnp.int32(0), jnp.ones_like(max_singular_value), rows / max_singular_value
    run_all = functools.partial(
        jax.lax.fori_loop, 0, _MAX_ITERATIONS, lambda _, x: iterate(x), initial
    )
    run_until_done = functools.partial(jax.lax.while_loop, is_unfinished, iterate, initial)
    # A GPU waits for the host in each iteration of a loop whose length is not static.
    return (
        jax.lax.platform_dependent(cpu=run_until_done, default=run_all) if stop_early else run_all()
    )[2]


@_orthonormalize_rows.defjvp
def _compute_basis_tangent(
    _: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    # Reverse mode needs a loop of static length.
    return jax.jvp(lambda rows: _orthonormalize_rows.fun(rows, False), primals, tangents)
