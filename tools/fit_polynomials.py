"""Write `compiler/vectors/coefficients.py`: for each function, the polynomial with the least greatest error."""

from pathlib import Path

import mpmath as mp

TARGET = Path(__file__).parents[1] / "src/opforge/compiler/vectors/coefficients.py"
GRID = 600
mp.mp.dps = 60


def odd(function):
    return lambda z: function(mp.sqrt(z)) / mp.sqrt(z)


def erf_tail(t):
    x = 1 / (t + 0.25) - 2
    return mp.erfc(x) * mp.exp(x * x)


# Name: what it stands for, the function, its interval, and the degrees for float32 and float64.
FITS = {
    "EXP": ("exp(r), for |r| up to ln(2) / 2", mp.exp, -0.347, 0.347, 5, 11),
    "EXP2": ("2**r, for |r| up to 1/2", lambda r: 2**r, -0.501, 0.501, 6, 11),
    "EXPM1": ("expm1(r) / r, for |r| up to ln(2) / 2", lambda r: mp.expm1(r) / r, -0.347, 0.347, 5, 10),
    "ATANH_NEAR": ("atanh(s) / s in s * s, for |s| up to 0.172", odd(mp.atanh), 0, 0.0295, 3, 7),
    "ATANH_FINE": ("The same, to more bits than a float has", odd(mp.atanh), 0, 0.0295, 4, 8),
    "ATANH_FAR": ("The same, for |s| up to 1/3", odd(mp.atanh), 0, 0.1112, 4, 10),
    "SIN": ("sin(r) / r in r * r, for |r| up to 0.8", odd(mp.sin), 0, 0.64, 3, 6),
    "COS": ("cos(r) in r * r, for |r| up to 0.8", lambda z: mp.cos(mp.sqrt(z)), 0, 0.64, 4, 7),
    "ASIN": ("asin(s) / s in s * s, for |s| up to 1/2", odd(mp.asin), 0, 0.25, 5, 12),
    "ATAN": ("atan(t) / t in t * t, for |t| up to 1", odd(mp.atan), 0, 1, 8, 20),
    "ERF": ("erf(x) / x in x * x, for |x| up to 1", odd(mp.erf), 0, 1, 6, 11),
    "ERF_TAIL": ("erfc(x) * exp(x * x) in 1 / (x + 2) - 1/4, for x from 1 to 6", erf_tail, -0.125, 1 / 12, 5, 14),
}


def fit(function, low, high, degree):
    """Remez's exchange, on relative error. The constant term is exact, so that exp(0) is 1."""
    first = function(mp.mpf(10) ** -40)
    grid = [low + (high - low) * (1 - mp.cos(mp.pi * (k + 0.5) / GRID)) / 2 for k in range(GRID)]
    values = [function(z) for z in grid]
    targets = [(value - first) / z for z, value in zip(grid, values, strict=True)]
    weights = [abs(z / value) for z, value in zip(grid, values, strict=True)]
    points = [int((k + 0.7) * GRID / (degree + 1)) for k in range(degree + 1)]
    for _ in range(8):
        rows = [[*(grid[i] ** p for p in range(degree)), (-1) ** k / weights[i]] for k, i in enumerate(points)]
        *terms, _ = mp.lu_solve(mp.matrix(rows), mp.matrix([targets[i] for i in points]))
        errors = [(mp.polyval(terms[::-1], z) - t) * w for z, t, w in zip(grid, targets, weights, strict=True)]
        points = [0]
        for i, error in enumerate(errors):
            if error * errors[points[-1]] < 0:
                points.append(i)
            elif abs(error) > abs(errors[points[-1]]):
                points[-1] = i
        while len(points) > degree + 1:
            points.pop(0 if abs(errors[points[0]]) < abs(errors[points[-1]]) else -1)
    return [float(term) for term in (first, *terms)], float(max(map(abs, errors)))


def main():
    lines = ['"""Polynomials for each dtype, lowest power first. `tools/fit_polynomials.py` writes this file."""', ""]
    lines.append("# fmt: off")
    for name, (meaning, function, low, high, *degrees) in FITS.items():
        lines += [f"# {meaning}.", f"{name} = {{"]
        for dtype, degree in zip(("float32", "float64"), degrees, strict=True):
            terms, error = fit(function, mp.mpf(low), mp.mpf(high), degree)
            lines.append(f'    "{dtype}": (  # Within {error:.0e}.')
            lines += ["        " + " ".join(f"{t!r}," for t in terms[k : k + 4]) for k in range(0, len(terms), 4)]
            lines.append("    ),")
        lines.append("}")
    TARGET.write_text("\n".join([*lines, "# fmt: on", ""]))


if __name__ == "__main__":
    main()
