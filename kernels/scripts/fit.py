"""Prints `src/vector/coefficients.rs`: the polynomials behind the vector functions."""

import math
from collections.abc import Callable

import numpy as np

Real = Callable[[float], float]
CDF_STEPS = 2.75
CDF_REACH = 5.5


def fit(function: Real, low: float, high: float, degree: int, weight: Real) -> list[float]:
    """The polynomial of least greatest weighted error, by reweighted least squares."""
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(600) + 0.5) / 600)
    weights = np.array([weight(point) for point in x])
    wanted = np.array([function(point) for point in x]) * weights
    basis = np.vander(x, degree + 1, increasing=True) * weights[:, None]
    emphasis = np.ones_like(x)
    for _ in range(200):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], wanted * root, rcond=None)[0]
        emphasis *= np.abs(basis @ solution - wanted) + 1e-30
        emphasis /= emphasis.sum()
    return [float(coefficient) for coefficient in solution]


def cdf(x: float) -> float:
    """The standard normal distribution function."""
    return math.erfc(-x / math.sqrt(2)) / 2


def cdf_piece(centre: int) -> list[float]:
    """The quartic for one step. The outermost two are constant, as they reach to infinity."""
    if centre in (-16, 15):
        return [float(centre > 0), 0, 0, 0, 0]
    return fit(lambda f: cdf((centre + f) / CDF_STEPS), -0.5, 0.5, 4, lambda _: 1)


def literal(values: list[float]) -> str:
    """A Rust array of f32."""
    return "[" + ", ".join(str(np.float32(value)) for value in values) + "]"


def show(name: str, meaning: str, values: list[float]) -> None:
    """Prints one constant."""
    print(f"\n/// {meaning}\npub const {name}: [f32; {len(values)}] = {literal(values)};")


def main() -> None:
    """Prints the module."""
    print("//! Polynomials, lowest degree first. `scripts/fit.py | rustfmt` writes this file.")
    print("\n#![allow(clippy::approx_constant)]")
    half = math.log(2) / 2
    show(
        "EXP",
        "`(exp(r) − 1 − r) / r²` for `|r| ≤ ½ log 2`.",
        fit(lambda r: (math.expm1(r) - r) / r**2, -half, half, 4, abs),
    )
    show(
        "EXP2",
        "`(2^f − 1) / f` for `|f| ≤ ½`.",
        fit(lambda f: (2**f - 1) / f, -0.5, 0.5, 4, lambda f: abs(f) / 2**f),
    )
    show(
        "ERF_NEAR",
        "`erf(x) / x − 1` in `x²`, for `|x| ≤ 1`.",
        fit(lambda t: math.erf(t**0.5) / t**0.5 - 1, 0, 1, 6, lambda _: 1),
    )
    show(
        "ERF_FAR",
        "`log₂(1 − erf(x))` in `x − 1`, for `1 ≤ x ≤ 4`.",
        fit(lambda t: math.log2(math.erfc(t + 1)), 0, 3, 6, lambda t: math.erfc(t + 1)),
    )
    print("\n/// From so far below 0, `½ − Φ` rounds to ½.")
    print(f"pub const NORMAL_REACH: f32 = {CDF_REACH};")
    show(
        "NORMAL_ROOT",
        "The fourth root of `Φ(x)` for `−NORMAL_REACH ≤ x ≤ 0`.",
        fit(lambda x: cdf(x) ** 0.25, -CDF_REACH, 0, 8, lambda x: (cdf(x) + 1e-8) ** 0.75),
    )
    pieces = [cdf_piece(index if index < 16 else index - 32) for index in range(32)]
    rows = ", ".join(literal([piece[degree] for piece in pieces]) for degree in range(5))
    only_x86 = '#[cfg(target_arch = "x86_64")]'
    show(
        "EXP2_ABOVE",
        f"`(2^f − 1) / f` for `0 ≤ f ≤ 1`.\n{only_x86}",
        fit(lambda f: (2**f - 1) / f, 0, 1, 4, lambda f: f / 2**f),
    )
    print(f"\n/// The pieces of [`NORMAL_PIECES`] in each unit of `x`.\n{only_x86}")
    print(f"pub const NORMAL_STEPS: f32 = {CDF_STEPS};")
    print("\n/// `Φ((n + f) / NORMAL_STEPS)` in `f`, by degree and then by `n mod 32`.")
    print(f"{only_x86}\npub const NORMAL_PIECES: [[f32; 32]; 5] = [{rows}];")


if __name__ == "__main__":
    main()
