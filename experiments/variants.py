"""Methods as their authors' code has them, where that differs from the paper."""

from typing import ClassVar

import jax

from jaxgcl.methods import ASP
from jaxgcl.methods.base import Embeddings, Params, State
from jaxgcl.methods.node_level.asp_inputs import ASPInputs


class AuthorsASP(ASP):
    """ASP with its cross loss reversed, and with dropout left on while it embeds."""

    pairs: ClassVar = (0, 1), (2, 3), (2, 0)

    def embed(self, params: Params, state: State, data: ASPInputs) -> Embeddings:
        key = jax.random.key(0)
        _, a, plain, far = data.draw_views(params, slice(None), key, self.dropout, "entry", (0, 0))
        return a + plain + far
