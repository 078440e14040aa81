"""The specialists on the workloads.

Each starts from the workload's point, and gives its seconds for an iteration with the
log-likelihood after `n` updates.
"""

import warnings
from collections.abc import Callable

import numba
import numpy as np
import pymc as pm
from measuring import per_iteration, run_r, timed
from numba.core.cgutils import alloca_once
from pymc.pytensorf import join_nonshared_inputs, rewrite_pregrad
from scipy.special import softmax
from scipy.stats import multivariate_normal, norm
from sklearn.mixture import GaussianMixture
from stepmix.stepmix import StepMix
from workloads import Workload

R_ITERATIONS = """
clock <- function(i) { t <- system.time(l <- fit(i)); c(t[[1]] + t[[2]], l) }
short <- min(replicate(repeats, clock(1)[1]))
long <- replicate(repeats, clock(n))
result <- c((min(long[1, ]) - short) / (n - 1), long[2, 1])
"""


def _gaussians(work: Workload) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, and the starting means and covariances."""
    y, mu = work.y.reshape(len(work.y), -1), work.start["mu"]
    if "sigma" in work.start:
        return y, mu[:, None], work.start["sigma"][:, None, None] ** 2
    chols = np.zeros((*mu.shape, mu.shape[1]))
    chols[:, *np.tril_indices(mu.shape[1])] = [work.start[f"chol_{k}"] for k in range(len(mu))]
    return y, mu, chols @ chols.mT


def scikit_learn(work: Workload, n: int) -> tuple[float, float]:
    y, means, covariances = _gaussians(work)
    precisions, scalar = np.linalg.inv(covariances), y.shape[1] == 1
    settings = {
        "covariance_type": "diag" if scalar else "full",  # The quicker form for one column.
        "precisions_init": precisions[:, 0] if scalar else precisions,
        "weights_init": work.start["w"],
        "means_init": means,
    }

    def fit(max_iter: int) -> GaussianMixture:
        with warnings.catch_warnings(action="ignore"):
            mixture = GaussianMixture(len(means), tol=0, reg_covar=0, max_iter=max_iter, **settings)
            return mixture.fit(y)

    seconds, mixture = per_iteration(fit, n)
    return seconds, mixture.score(y) * len(y)


def scikit_learn_default(work: Workload) -> tuple[float, float]:
    """The whole default fit."""
    y = work.y[:, None]
    seconds, mixture = timed(lambda: GaussianMixture(len(work.start["w"]), random_state=0).fit(y))
    return seconds, mixture.score(y) * len(y)


def mclust(work: Workload, n: int) -> tuple[float, float]:
    y, means, covariances = _gaussians(work)
    densities = [multivariate_normal(m, c).logpdf(y) for m, c in zip(means, covariances)]
    z = softmax(np.log(work.start["w"]) + np.transpose(densities), 1)
    code = """
    suppressMessages(library(mclust))
    fit <- function(i) meV(y, z, control = emControl(tol = 0, itmax = i), warn = FALSE)$loglik
    """
    return tuple(run_r(code + R_ITERATIONS, y=y, z=z, n=n, repeats=2))


def flexmix(work: Workload, n: int) -> tuple[float, float]:
    """Its own driver divides by n - p, so it gets one that gives the maximum-likelihood sigma."""
    start = work.start
    densities = norm.logpdf(work.y[:, None], work.x @ start["beta"].T, start["sigma"])
    code = """
    suppressMessages(library(flexmix))
    driver <- FLXMRglm()
    driver@fit <- function(x, y, w, component) {
      fit <- lm.wfit(x, y, w = w)
      sigma <- sqrt(sum(w * fit$residuals^2) / sum(w))
      driver@defineComponent(list(coef = coef(fit), df = ncol(x) + 1, sigma = sigma))
    }
    fit <- function(i) flexmix(y ~ x - 1, cluster = z, model = driver,
      control = list(iter.max = i, tolerance = 0, minprior = 0))@logLik
    """
    z = softmax(np.log(start["w"]) + densities, 1)
    return tuple(run_r(code + R_ITERATIONS, y=work.y, x=work.x, z=z, n=n, repeats=1))


def stepmix(work: Workload, n: int) -> tuple[float, float]:
    """The two calls of StepMix's own loop, because its `fit` takes no starting point."""
    y, ones = work.y.astype(float), np.ones(len(work.y))
    model = StepMix(len(work.start["w"]), measurement="binary", max_iter=1, progress_bar=0)
    with warnings.catch_warnings(action="ignore"):
        model.fit(y[:500])

    def fit() -> None:
        model.weights_, model._mm.parameters["pis"] = work.start["w"].copy(), work.start["p"].copy()
        for _ in range(n):
            log_responsibilities = model._e_step(y, sample_weight=ones)[1]
            model._m_step(y, np.exp(log_responsibilities), None, sample_weight=ones)

    return timed(fit, 2)[0] / n, model._e_step(y, sample_weight=ones)[0] * len(y)


def pymc_score(work: Workload) -> Callable[[], float]:
    """A call of PyMC's compiled likelihood and gradient, as `pm.find_MAP` makes them."""
    model, point = work.model, {}
    for rv in model.free_RVs:
        transform, value = model.rvs_to_transforms[rv], work.start[rv.name]
        free = transform.forward(value, *rv.owner.inputs).eval() if transform else value
        point[model.rvs_to_values[rv].name] = free
    likelihood = model.logp(model.observed_RVs, jacobian=False)
    (likelihood,), theta = join_nonshared_inputs(point, [likelihood], model.value_vars)
    likelihood = rewrite_pregrad(likelihood)
    function = pm.compile([theta], [likelihood, pm.pytensorf.gradient(likelihood, [theta])])
    flat = np.concatenate([point[value.name].ravel() for value in model.value_vars])
    return lambda: float(function(flat)[0])


def hand_written_classes(work: Workload, count: int) -> tuple[float, float]:
    """An iteration of W3 by a loop that knows its shape: two lookups of ten items, and no `exp`."""

    @numba.extending.intrinsic
    def on_stack(_):
        """Eight numbers that LLVM can keep in a register, unlike those of `np.empty`."""
        return numba.types.CPointer(numba.float64)(), lambda context, builder, *_: alloca_once(
            builder, context.get_value_type(numba.float64), 8
        )

    @numba.njit(fastmath={"contract", "reassoc", "nsz", "arcp"}, error_model="numpy")
    def sum_by_code(codes: np.ndarray, table: np.ndarray) -> tuple[float, np.ndarray]:
        sums, joint, logp, product = np.zeros_like(table), numba.carray(on_stack(), 8), 0.0, 1.0
        for row in range(len(codes)):
            first, second, total = codes[row, 0], codes[row, 1], 0.0
            for k in range(8):
                joint[k] = table[0, first, k] * table[1, second, k]
                total += joint[k]
            if (product := product * total) < 1e-100:
                logp, product = logp + np.log(product), 1.0
            total = 1 / total
            for k in range(8):
                sums[0, first, k] += joint[k] * total
            for k in range(8):
                sums[1, second, k] += joint[k] * total
        return logp + np.log(product), sums

    codes = (work.y.reshape(-1, 2, 10) @ 2.0 ** np.arange(10)).astype("uint16")
    bits = (np.arange(1024)[:, None] >> np.arange(10) & 1).astype(float)

    def fit(n_iter: int) -> list[float]:
        w, p, logps = work.start["w"], work.start["p"], []
        for _ in range(n_iter + 1):
            halves, table = p.T.reshape(2, 10, -1), np.zeros((2, 1024, 8))
            table[..., : len(w)] = np.exp(bits @ np.log(halves) + (1 - bits) @ np.log1p(-halves))
            table[0, :, : len(w)] *= w
            logp, sums = sum_by_code(codes, table)
            counts = sums[0].sum(0)[: len(w)]
            w, p = counts / counts.sum(), ((bits.T @ sums).reshape(20, 8)[:, : len(w)] / counts).T
            logps.append(logp)
        return logps

    fit(1)
    seconds, logps = per_iteration(fit, 41, 4)
    return seconds, logps[count]
