"""Do the 95% intervals hold the true value 95% of the time? Run this file as a script for a larger table."""

import math

import numpy as np
import pandas as pd
import pytest

from flatspeed.stats.kendall import kendall, tau_difference
from flatspeed.stats.partial import partial_rho


def normal_tau(tau):
    "Normal columns with correlation r have tau = 2 arcsin(r) / pi."
    r = math.sin(tau * math.pi / 2)

    def trial(rng, n):
        y, noise = rng.normal(size=(2, n))
        return kendall(r * y + math.sqrt(1 - r**2) * noise, y), tau

    return trial


def tied_tau(rng, n):
    "Three levels, and a measure that copies the target half of the time. Tau-b is 1/4 + 1/2 x 4/9."
    y, other = rng.integers(3, size=(2, n))
    return kendall(np.where(rng.random(n) < 0.5, y, other), y), 17 / 36


def funnel_tau(rng, n):
    "The measure's spread grows with the target, and its sign is random."
    y = rng.normal(size=n)
    return kendall(np.exp(2 * y) * rng.normal(size=n), y), 0.0


def difference(rng, n):
    "Two measures that share their noise in part, with taus of 0.6 and 0.4."
    y, shared, *own = rng.normal(size=(4, n))
    first, second = (
        y * math.tan(tau * math.pi / 2) + (shared + noise) / math.sqrt(2)
        for tau, noise in zip((0.6, 0.4), own, strict=True)
    )
    return tau_difference(first, second, y), 0.2


def normal_partial(shared):
    "Both columns follow the control, and `shared` scales what else they have in common."

    def spearman(r):
        return 6 / math.pi * math.asin(r / 2)

    variance = 2 + shared**2
    between, to_control = spearman((1 + shared**2) / variance), spearman(1 / math.sqrt(variance))

    def trial(rng, n):
        control, common, *own = rng.normal(size=(4, n))
        x, y = control + shared * common + np.array(own)
        return partial_rho(x, y, control), (between - to_control**2) / (1 - to_control**2)

    return trial


CASES = {
    "tau 0": normal_tau(0.0),
    "tau 0.6": normal_tau(0.6),
    "tau 0.9": normal_tau(0.9),
    "tau, three levels": tied_tau,
    "tau, uneven spread": funnel_tau,
    "difference of taus": difference,
    "partial rho, weak": normal_partial(0.0),
    "partial rho, strong": normal_partial(2.0),
}


def coverage(case, n, trials):
    "A missing interval counts as a miss."
    rng = np.random.default_rng(n)
    return np.mean([found.low <= truth <= found.high for found, truth in (case(rng, n) for _ in range(trials))])


@pytest.mark.parametrize("name", CASES)
def test_intervals_cover_on_a_grid_of_the_papers_size(name):
    assert 0.915 <= coverage(CASES[name], n=45, trials=400) <= 0.99


if __name__ == "__main__":
    table = {n: {name: coverage(case, n, trials=1000) for name, case in CASES.items()} for n in (12, 45, 135)}
    print(pd.DataFrame(table).rename_axis(columns="runs"))
