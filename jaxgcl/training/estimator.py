"""A scikit-learn transformer over `fit`."""

import copy
import numbers
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from jaxgcl.devices import Precision
from jaxgcl.graph.host_graph import GraphLike
from jaxgcl.methods import DEFAULT, Method
from jaxgcl.optimizers import Optimizer
from jaxgcl.training.fitting import fit


class GraphEmbedding(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Embeds the nodes of a `Graph` or of `Tables`. The arguments are those of `fit`.

    A method's settings are parameters too, as in `set_params(method__temperature=0.3)`.

    Attributes:
        model_: The fitted `Model`.
    """

    def __init__(
        self,
        method: Method | None = None,
        *,
        optimizer: Optimizer | None = None,
        steps: int | None = None,
        precision: Precision | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.method, self.optimizer, self.steps = method, optimizer, steps
        self.precision, self.random_state = precision, random_state

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters and, if `deep`, the method's settings."""
        settings = self.method.to_dict() if deep and isinstance(self.method, Method) else {}
        return super().get_params(deep) | {f"method__{k}": v for k, v in settings.items()}

    def set_params(self, **params: Any) -> Self:
        """Set parameters. The method is frozen, so changing its settings replaces it."""
        nested = [name for name in params if name.startswith("method__")]
        settings = {name.removeprefix("method__"): params.pop(name) for name in nested}
        super().set_params(**params)
        if settings:  # As for any estimator, names are validated here, and values by `fit`.
            method = self.method or DEFAULT()
            if unknown := settings.keys() - method.to_dict().keys():
                method.replace(**dict.fromkeys(unknown))  # Raises, and lists the settings.
            self.method = copy.copy(method)
            vars(self.method).update(settings)
        return self

    def fit(self, X: GraphLike, y: object = None) -> Self:
        """Train on the graph `X`. `y` is never read."""
        seed: Any = self.random_state
        is_seed = isinstance(seed, numbers.Integral)
        self.model_ = fit(
            int(seed) if is_seed else check_random_state(seed).randint(2**31),
            X,
            self.method.replace() if isinstance(self.method, Method) else self.method,
            optimizer=self.optimizer,
            steps=self.steps,
            precision=self.precision,
            progress=False,
        )
        self._n_features_out = self.model_.width(X)
        return self

    def transform(self, X: GraphLike) -> np.ndarray:
        """Return a row for each node of the graph `X`."""
        check_is_fitted(self)
        return self.model_.embed(X)
