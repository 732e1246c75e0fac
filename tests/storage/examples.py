"""One result of each kind that can be saved, and what a user would ask of it.

``python -m tests.storage.examples`` writes the fixtures of a new format version. Those of earlier ones never change.
"""

import datetime
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jbayes as jb
from jbayes._core.archive import VERSION
from jbayes.interop import GroupFits, formula
from jbayes.regression._sampled import sampled

FIXTURES = Path(__file__).parent / "fixtures"
X = np.linspace(0, 1, 12)
Y = np.array([0.1, 0.7, 0.8, 1.3, 0.9, 1.1, 0.4, 0.5, -0.2, -0.3, -0.9, -0.7])
TWO, NEW = np.column_stack([X, X**2]), np.array([0.25, 0.6])
MODEL = jb.Model(
    m=dist.Normal(0.0, 1.0), s=dist.Gamma(2.0, 1.0), twice=lambda m: 2 * m, y=lambda m, s: dist.Normal(m, s**-0.5)
)
DAYS = [datetime.date(2020, 1, 1 + k // 6) for k in range(12)]
TABLE = {"y": Y, "x": X, "day": DAYS, "site": list("ab") * 6}


def hinge(x, at):
    return jnp.maximum(x - at, 0)


def draw(target, **options):
    with warnings.catch_warnings(action="ignore", category=jb.errors.ConvergenceWarning):
        return jb.sample(jax.random.key(0), target, num_chains=2, num_draws=12, thin=1, **options)


def results():
    key, b, c, r, gp = jax.random.key(0), jb.basis, jb.conjugate, jb.regression, jb.gp
    basis = b.polynomial(2) + b.fourier(1) * b.gaussian(2) + b.bspline(4).on(0) + b.wavelet(1) + b.identity()
    fit, integrated = r.fit(X, Y, basis=basis, alpha=1.0, beta=20.0), r.integrate(TWO, Y)
    kernel = gp.rbf() * gp.periodic(2.0) + gp.linear()
    regression = c.GaussianGammaRegression([0.0, 0.0], 1.0, 2.0, 1.0)
    terms = formula.fit("y ~ polynomial(x, 3) + C(site, Sum) + scale(day)", TABLE)
    return {
        "formula": terms,
        "formula with ard": formula.fit("y ~ x * site", TABLE, ard=True),
        "learned": [
            r.fit(X, Y),
            r.fit(X, Y, ard=True),
            r.fit(X, Y, basis=b.gaussian(3), tune="width"),
            jax.jit(r.fit)(X, Y),
        ],
        "groups": GroupFits("site", {"a": terms}),
        "sampled": sampled({name: x[None] for name, x in integrated.sample(key, 8).items()}, True, "student_t", 3.0),
        "draws": draw(MODEL.condition(y=Y)),
        "batch": draw(MODEL.condition_each(DAYS, y=Y), keep="m"),
        "fit": fit,
        "function": r.fit(X, Y, basis=b.from_function(hinge, at=0.3), alpha=1.0, beta=20.0),
        "comparison": jb.evidence.compare({"curve": integrated, 0: r.integrate(TWO[:, 1:], Y)}),
        "prediction": fit.predict(NEW),
        "selection": r.select(TWO, Y),
        "stream": r.stream(2).update(TWO, Y),
        "points": [r.least_squares(TWO, Y), r.lad(TWO, Y), r.map_estimate(TWO, Y, penalty=0.1)],
        "gp": gp.fit(X, Y, kernel, noise_variance=0.05),
        "circular": (jb.circular.fit(Y), jb.circular.posterior(Y)),
        "optimum": jb.evidence.optimize(key, MODEL.condition(y=Y), "s", num_starts=1),
        "conjugate": [
            c.BetaBinomial(1.0, 1.0).update([1, 0, 1]),
            c.DirichletCategorical([1.0, 2.0]).update([0, 1]),
            c.DirichletMultinomial([1.0, 2.0]).update([3, 1]),
            c.GammaExponential(1.0, 1.0).update(X),
            c.GammaPoisson(1.0, 1.0).update([2, 3]),
            c.GaussianGamma(0.0, 1.0, 2.0, 1.0).update(Y),
            c.GaussianMean(0.0, 1.0, 1.0).update(Y),
            c.GaussianPrecision(2.0, 1.0, 0.0).update(Y),
            c.GaussianWishart([0.0, 0.0], 1.0, 4.0, np.eye(2)).update(TWO),
            c.Hypotheses([0.4, 0.6]).update([0.75, 0.25]),
            c.MultivariateGaussianMean([0.0, 0.0], np.eye(2), np.eye(2)).update(TWO),
            c.MultivariateGaussianPrecision(4.0, np.eye(2), [0.0, 0.0]).update(TWO),
            regression.update(TWO, Y),
        ],
        "statistics": [regression.statistics(TWO, Y), c.GammaPoisson(1.0, 1.0).statistics([2, 3])],
        "student": regression.update(TWO, Y).predictive(TWO[:2]),
    }


def answers(saved):
    c = jb.conjugate
    priors = c.GaussianGammaRegression([0.0, 0.0], 1.0, 2.0, 1.0), c.GammaPoisson(1.0, 1.0)
    return {
        "formula": [own.predict(TABLE).interval(0.9) for own in (saved["formula"], saved["groups"].fits["a"])],
        "sampled": saved["sampled"].predict(TWO).interval(0.9),
        "draws": [saved["draws"]["twice"], saved["draws"].summary().to_numpy(), saved["draws"].acceptance_rate],
        "batch": [saved["batch"].summary().to_numpy(), saved["batch"].at(1)["m"]],
        **{name: saved[name].predict(NEW).interval(0.9) for name in ("fit", "function", "gp")},
        "comparison": saved["comparison"].predict({"curve": TWO, 0: TWO[:, 1:]}).std,
        "prediction": [saved[name].interval(0.5) for name in ("prediction", "student")],
        "selection": saved["selection"].predict(TWO).std,
        "stream": saved["stream"].update(TWO[:3], Y[:3]).fit().coef,
        "points": [estimate.predict(TWO) for estimate in saved["points"]],
        "circular": [saved["circular"][0].mean, saved["circular"][1].log_evidence],
        "optimum": [saved["optimum"].values["s"], saved["optimum"].log_evidence],
        "conjugate": [(pair.mean, pair.log_evidence) for pair in saved["conjugate"]],
        "statistics": [prior.update(own).log_evidence for prior, own in zip(priors, saved["statistics"], strict=True)],
    } | (later_answers(saved) if "learned" in saved else {})


def later_answers(saved):
    """Of what version 1 lacks. Some bands come from a Markov chain, whose path may differ between versions of JAX."""
    return {
        "gp": saved["gp"].predict(NEW).mean,
        "learned": [own.predict(NEW).mean for own in saved["learned"]],
        "formula with ard": [saved["formula with ard"].coef.to_numpy(), saved["formula with ard"].predict(TABLE).mean],
        "priors": saved["formula"].priors["scale(day)"].parameters["scale"],
    }


if __name__ == "__main__":
    (folder := FIXTURES / f"version{VERSION}").mkdir(parents=True)
    made = results()
    jb.save(folder / "results.npz", made)
    draws = draw(MODEL.condition(y=Y), checkpoint=folder / "checkpoint")["m"]
    batch = draw(MODEL.condition_each(DAYS, y=Y), checkpoint=folder / "batch-checkpoint")["m"]
    leaves = {f"{name} {k}": x for name, own in answers(made).items() for k, x in enumerate(jax.tree.leaves(own))}
    np.savez(folder / "answers.npz", checkpoint=draws, **leaves, **{"batch-checkpoint": batch})
