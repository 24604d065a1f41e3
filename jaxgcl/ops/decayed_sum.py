"""Running sums whose earlier terms decay."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def accumulate_decayed(
    values: Float[Array, "rows width"],
    factors: Float[Array, " rows"],
    max_length: Int[Array, ""] | int,
) -> Float[Array, "rows width"]:
    """Return `sums[i] = values[i] + factors[i] * sums[i - 1]`.

    A factor of 0 starts a segment, as the first must. No segment is longer than `max_length`.
    Terms are paired by their distance from row i, unlike in `associative_scan`, so a sum is the
    same to the last bit wherever its segment lies and whatever follows it.
    """

    def double_window(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        sums, products, shift = state
        sums += products[:, None] * jnp.roll(sums, shift, 0)
        return sums, products * jnp.roll(products, shift), 2 * shift

    initial = values, factors, jnp.ones((), jnp.int32)
    return jax.lax.while_loop(lambda state: state[2] < max_length, double_window, initial)[0]
