import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxgcl import SparseMatrix, devices, losses
from tests import formulas

PAIRWISE = [
    (losses.info_nce, formulas.gca_loss),
    (losses.asp_info_nce, formulas.asp_loss),
    (losses.decoupled_info_nce, formulas.decoupled_loss),
]


def views(rows, columns):
    i, j = np.indices((rows, columns)) + 1
    u = np.sin(i * j)
    return u.astype(np.float32), (u + np.cos(i * (j + 1))).astype(np.float32)


@pytest.mark.parametrize(
    ("shape", "temperature", "expected"),
    [  # From the authors' own loss functions, in float64.
        ((5, 3), 0.5, (1.25738548, 0.43797351, 1.53960035, 0.84123458)),
        ((300, 16), 0.2, (4.55601783, 0.07373216, 4.98254349, 0.57725761)),
        ((1500, 64), 1.2, (7.48409629, 0.03614579, 7.88950021, 0.04946998)),
    ],
)
def test_the_authors_values(shape, temperature, expected):
    gca, by_u = jax.value_and_grad(losses.info_nce)(*views(*shape), temperature)
    asp, by_v = jax.value_and_grad(losses.asp_info_nce, 1)(*views(*shape), temperature)
    assert_allclose([gca, np.linalg.norm(by_u), asp, np.linalg.norm(by_v)], expected, rtol=2e-5)


@pytest.fixture(params=[0, 2**20], ids=["recomputed", "kept"])
def small_tiles(request, monkeypatch):
    tuning = devices.tuning()._replace(tile=16, alignment=8, working_bytes=request.param)
    monkeypatch.setattr(devices, "tuning", lambda: tuning)
    jax.clear_caches()


@pytest.mark.parametrize(("fast", "dense"), PAIRWISE)
def test_masked_tiles_match_the_formula_at_any_temperature(small_tiles, fast, dense):
    u, v = np.random.default_rng(0).normal(size=(2, 43, 7)).astype(np.float32)
    v[0], mask = -u[0], np.arange(43) % 5 != 3  # One pair is opposed.
    junk = np.where(mask[:, None], u, np.nan)
    run = jax.jit(jax.value_and_grad(fast, (0, 1, 2)))
    for t in (2.0, 0.5, 0.03, 0.028, 0.01, 0.001):
        value, (by_u, by_v, by_t) = run(junk, v, t, mask)
        assert_allclose(value, dense(u[mask], v[mask], t), rtol=1e-5)
        formulas.assert_gradient(lambda x, t=t: dense(x[mask], v[mask], t), u, by_u)
        formulas.assert_gradient(lambda x, t=t: dense(u[mask], x[mask], t), v, by_v)
        formulas.assert_gradient(lambda x: dense(u[mask], v[mask], x), t, by_t)


def test_the_anchor_is_not_its_own_negative():
    assert_allclose(losses.info_nce(np.eye(2), np.eye(2), 1.0), np.log(1 + 2 / np.e), rtol=1e-6)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_zero_rows_and_nearly_empty_masks_stay_finite(count):
    u, v = views(5, 3)
    u[0] = 0
    value, gradient = jax.value_and_grad(losses.info_nce)(u, v, 0.5, np.arange(5) < count)
    assert_allclose(value, formulas.gca_loss(u[:count], v[:count], 0.5) if count else 0, atol=1e-6)
    assert np.isfinite(gradient).all()


@given(st.integers(0, 10**6), st.floats(0.002, 5))
def test_order_and_lengths_of_rows_do_not_matter(seed, temperature):
    rng = np.random.default_rng(seed)
    (u, v), order = rng.normal(size=(2, 12, 4)), rng.permutation(12)
    moved = losses.info_nce(v[order] * rng.uniform(0.1, 9, (12, 1)), u[order], temperature)
    assert_allclose(moved, formulas.gca_loss(u, v, temperature), rtol=1e-4)


def test_maps_over_temperatures():
    u, v = views(20, 4)
    temperatures = jnp.array([0.002, 0.5])
    values, gradients = jax.vmap(jax.value_and_grad(losses.info_nce), (None, None, 0))(
        u, v, temperatures
    )
    for t, value, gradient in zip(temperatures.tolist(), values, gradients, strict=True):
        assert_allclose(value, formulas.gca_loss(u, v, t), rtol=1e-5)
        formulas.assert_gradient(lambda x, t=t: formulas.gca_loss(x, v, t), u, gradient)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.grad])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.grad])
def test_second_derivatives_in_any_order_of_modes(outer, inner):
    u, v = views(6, 3)
    second = jax.jit(outer(inner(lambda t: losses.info_nce(u, v, t))))(0.5)
    at = [formulas.gca_loss(u, v, 0.5 + d) for d in (-1e-4, 0, 1e-4)]
    assert_allclose(second, np.diff(at, 2)[0] / 1e-8, rtol=1e-3)


@pytest.mark.parametrize("temperature", [0.5, 0.01])
def test_the_partition_has_one_jacobian_in_both_modes_and_under_a_map(temperature):
    (u, v), mask = views(7, 3), np.arange(7) != 2

    def partition(u):
        return losses.log_partition(u, v, temperature, mask)

    forward, backward = jax.jacfwd(partition)(u[:4]), jax.jacrev(partition)(u[:4])
    assert_allclose(forward, backward, rtol=1e-3, atol=1e-3)
    mapped = jax.grad(lambda rows: jax.vmap(partition)(rows).sum())(u[:4, None])
    assert_allclose(mapped[:, 0], forward.sum(0), rtol=1e-3, atol=1e-3)


def test_memory_is_linear_with_the_gradient():
    def used(n):
        x = jax.ShapeDtypeStruct((n, 128), np.float32)
        compiled = jax.jit(jax.grad(losses.info_nce, (0, 1))).lower(x, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert used(170_000) < min(2e9, 4.5 * used(42_500))


def test_bad_arguments_are_refused():
    u, v = views(5, 3)
    with pytest.raises(ValueError, match="one shape"):
        losses.info_nce(u, v[:4])
    with pytest.raises(ValueError, match="temperature"):
        losses.info_nce(u, v, 0)


def test_mutual_information_is_at_most_log_n_and_reached_by_equal_views():
    u = np.eye(8)
    assert_allclose(losses.mutual_information_bound(u, u, 0.01), np.log(8), atol=1e-4)
    assert losses.mutual_information_bound(u, np.roll(u, 1, 0), 0.5) < 0


def standard(x):
    return (x - x.mean(0)) / x.std(0, ddof=1) / np.sqrt(len(x))


def cca(u, v):
    a, b = standard(u), standard(v)
    return -np.trace(a.T @ b) + 0.1 * sum(((z.T @ z - np.eye(4)) ** 2).sum() for z in (a, b))


def barlow_twins(u, v):
    c = standard(u).T @ standard(v)
    return ((np.diag(c) - 1) ** 2).sum() + 0.1 * ((c - np.diag(np.diag(c))) ** 2).sum()


def vicreg(u, v):
    covariances = [np.cov(z.T) for z in (u / 3, v)]
    variance = np.mean([np.maximum(1 - np.sqrt(np.diag(c) + 1e-4), 0) for c in covariances])
    covariance = sum(((c - np.diag(np.diag(c))) ** 2).sum() / 4 for c in covariances)
    return 2 * ((u / 3 - v) ** 2).mean() + 3 * variance + 5 * covariance


def triplet(u, v):
    near, far = np.linalg.norm([u - v, u - v**2], axis=2)
    return np.maximum(near - far + 0.3, 0).mean()


@pytest.mark.parametrize(
    ("fast", "dense"),
    [
        (lambda u, v, m: losses.vicreg(u / 3, v, (2, 3, 5), m), vicreg),
        (lambda u, v, m: losses.triplet(u, v, v**2, 0.3, m), triplet),
        (
            lambda u, v, m: losses.scaled_cosine(u, v, 3, m),
            lambda u, v: np.mean((1 - (formulas.unit(u) * formulas.unit(v)).sum(1)) ** 3),
        ),
        (lambda u, v, m: losses.cca(u, v, 0.1, m), cca),
        (lambda u, v, m: losses.barlow_twins(u, v, 0.1, m), barlow_twins),
        (losses.bootstrap, lambda u, v: 1 - (formulas.unit(u) * formulas.unit(v)).sum(1).mean()),
        (
            lambda u, v, m: losses.jensen_shannon(u[:, 0], v[:, 0], m),
            lambda u, v: np.log1p(np.exp(np.r_[-u[:, 0], v[:, 0]])).mean(),
        ),
    ],
)
def test_the_other_losses_match_their_formulas(fast, dense):
    (u, v), mask = views(20, 4), np.arange(20) % 4 != 1
    value, gradient = jax.value_and_grad(fast)(u, v, mask)
    assert_allclose(value, dense(u[mask], v[mask]), rtol=1e-5)
    formulas.assert_gradient(lambda x: dense(x[mask], v[mask].astype(float)), u, gradient)


def test_bootstrap_does_not_train_its_target():
    assert not jax.grad(losses.bootstrap, 1)(*views(5, 3)).any()


@pytest.mark.parametrize(("anchors", "skip_own", "hardness"), [(50, False, None), (21, True, 0.7)])
def test_the_partition_matches_its_formula(small_tiles, anchors, skip_own, hardness):
    rng = np.random.default_rng(0)
    u, v = (rng.normal(size=(n, 7)).astype(np.float32) for n in (anchors, 37))
    w, mask, mix = rng.lognormal(size=37), np.arange(37) % 5 != 3, rng.normal(size=anchors)

    def fast(u, v, t, w):
        out = losses.log_partition(u, v, t, mask, weights=w, skip_own=skip_own, hardness=hardness)
        return out @ mix, out

    def dense(u, v, t, w):
        return formulas.log_partition(u, v, t, w * mask, skip_own, hardness or 0)

    run = jax.jit(jax.grad(fast, range(4), has_aux=True))
    for t in (0.5, 0.05, 0.005):
        gradients, out = run(u, np.where(mask[:, None], v, np.nan), t, w)
        at = [u, v, t, w]
        assert_allclose(out, dense(*at), rtol=1e-5)
        for i, gradient in enumerate(gradients):
            along = lambda x, at=at, i=i: dense(*at[:i], x, *at[i + 1 :]) @ mix  # noqa: E731
            formulas.assert_gradient(along, at[i], gradient, rtol=5e-3)


def test_the_partition_of_nothing_is_minus_infinity_and_has_no_gradient():
    u, v = views(3, 2)

    def total(u):
        out = losses.log_partition(u, v, mask=np.arange(3) == 0, skip_own=True, hardness=0.0)
        return jnp.logaddexp(out, 0).sum(), out

    gradient, out = jax.grad(total, has_aux=True)(u)
    assert_allclose(out, [-np.inf, *(formulas.unit(u[1:]) @ formulas.unit(v)[0] / 0.5)], 1e-5)
    assert not gradient[0].any() and np.isfinite(gradient).all()
    assert np.isneginf(losses.log_partition(u, v[:0])).all()


@pytest.mark.parametrize("kind", ["matrix", "labels", "two lists of labels"])
def test_several_positives_match_their_formula(kind):
    (u, v), mask, skip_own = views(20, 4), np.arange(20) != 7, kind != "two lists of labels"
    labels = np.r_[-1, -1, 5, np.arange(17) % 3 * 1000]
    p, real = ((labels[:, None] == labels) & (labels >= 0)) * 1.0, mask
    if kind == "matrix":
        p *= np.random.default_rng(0).uniform(size=p.shape)
        positives = SparseMatrix.from_scipy(sp.csr_array(p))
    elif kind == "labels":
        positives = labels
    else:
        u, p, real, positives = u[:9], p[:9], True, (labels[:9], labels)
    p = p * mask * (1 - skip_own * np.eye(*p.shape))
    real = real & p.any(1)

    def dense(v):
        positive = (p * (formulas.unit(u) @ formulas.unit(v).T)).sum(1)[real] / p.sum(1)[real]
        return formulas.log_partition(u, v, 0.3, mask, skip_own, 1)[real] - positive / 0.3

    def fast(v, **more):
        options = {"skip_own": skip_own, "hardness": 1, **more}
        return losses.multi_positive_info_nce(u, v, positives, 0.3, mask, **options)

    value, gradient = jax.jit(jax.value_and_grad(fast))(v)
    assert_allclose(value, dense(v).mean(), rtol=1e-5)
    formulas.assert_gradient(lambda x: dense(x).mean(), v, gradient)
    each = np.asarray(fast(v, per_node=True))
    assert_allclose(each[real], dense(v), rtol=1e-5)
    assert not each[~real].any()


def test_debiased_and_hard_negatives_match_their_formula():
    (u, v), mask = views(20, 4), np.arange(20) % 4 != 1

    def dense(u, t, prior, hardness):
        e = np.exp(formulas.unit(u[mask]) @ formulas.unit(np.r_[u[mask], v[mask]]).T / t)
        p, others = np.diag(e, 15), e[~np.tile(np.eye(15, dtype=bool), 2)].reshape(15, 28)
        total = (others ** (1 + hardness)).sum(1) / (others**hardness).mean(1)
        g = np.maximum((total - 28 * prior * p) / (1 - prior), 28 * np.exp(-1 / t))
        return np.log1p(g / p).mean()

    @jax.jit
    @jax.value_and_grad
    def fast(u, t, prior, hardness):
        return losses.debiased_info_nce(u, v, t, mask, prior=prior, hardness=hardness)

    for at in [(0.5, 0.0, 0.0), (0.5, 0.4, 0.0), (0.5, 0.1, 1.0), (0.01, 0.1, 0.5)]:
        value, gradient = fast(u, *at)
        assert_allclose(value, dense(u, *at), rtol=1e-4)
        formulas.assert_gradient(lambda x, at=at: dense(x, *at), u, gradient)


def test_each_nodes_loss():
    (u, v), mask = views(9, 4), np.arange(9) < 8
    a, b = u[:8], v[:8]
    positive = (formulas.unit(a) * formulas.unit(b)).sum(1) / 0.5
    below = [
        formulas.log_partition(x, np.r_[x, y], 0.5, np.ones(16), True) for x, y in ((a, b), (b, a))
    ]
    expected = np.r_[np.mean(below, 0) - positive, 0]
    assert_allclose(losses.info_nce(u, v, 0.5, mask, per_node=True), expected, rtol=1e-5)


def test_neighbours_as_positives_and_hard_negatives_take_linear_memory():
    def used(n):
        def loss(u, v, rows, columns, values):
            positives = SparseMatrix(rows, columns, values, (n, n))
            return losses.multi_positive_info_nce(u, v, positives, hardness=1.0)

        x, ends = jax.ShapeDtypeStruct((n, 128), np.float32), np.zeros(10 * n, np.int32)
        compiled = jax.jit(jax.grad(loss, (0, 1))).lower(x, x, ends, ends, ends + 1.0).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert used(100_000) < min(1.5e9, 4.5 * used(25_000))


def test_the_losses_alone_multiply_in_float32():
    lowered = jax.jit(losses.info_nce).lower(np.eye(3), np.eye(3)).as_text()
    assert "HIGHEST" in lowered and "DEFAULT" not in lowered


@pytest.mark.parametrize(("prior", "hardness"), [(0.0, None), (0.1, 0.5)])
def test_nodes_against_graphs_match_their_formula(small_tiles, prior, hardness):
    u, v, own = views(90, 4)[0], views(5, 4)[1], np.arange(90) % 5 - 1

    def dense(u):
        scores, mine = u[own >= 0] @ v[:4].T, own[own >= 0, None] == np.arange(4)
        shares = np.exp((hardness or 0) * scores) * ~mine
        false = (shares * np.logaddexp(0, scores)).sum(1) / shares.sum(1)
        false = np.maximum(false - prior * np.logaddexp(0, scores[mine]), 0) / (1 - prior)
        return np.mean(np.logaddexp(0, -scores[mine]) + false) / 2

    fast = jax.value_and_grad(losses.jensen_shannon_pairs)
    value, gradient = fast(u, v, own, np.arange(5) < 4, prior=prior, hardness=hardness)
    assert_allclose(value, dense(u), rtol=1e-5)
    formulas.assert_gradient(dense, u, gradient)
