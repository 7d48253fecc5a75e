"""Amounts, written for people."""


def size(count: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= factor:
            return f"{count / factor:,.1f} {unit}"
    return f"{count / 1e3:,.0f} kB" if count >= 1e3 else f"{count:.0f} bytes"


def hours(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} hours"
    return f"{seconds / 3600:.2g} hours ({seconds:,.0f} s)" if seconds >= 3.6 else f"{seconds:.2g} s"


def span(seconds: float) -> str:
    for unit, factor in (("h", 3600), ("min", 60)):
        if seconds >= 2 * factor:
            return f"{seconds / factor:,.0f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 0.1 else "under 0.1 s"


def speed(ratio: float) -> str:
    return f"{ratio:,.0f} x real time" if ratio >= 10 else f"{ratio:.2g} x real time"


def shards(numbers: list[int]) -> str:
    """Write sorted numbers so that they cannot be read as a count."""
    return f"shard{'s' * (len(numbers) > 1)} #{ranges(numbers)}"


def ranges(numbers: list[int]) -> str:
    """Write sorted numbers as in "0-3, 7"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    shown = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:12]]
    return ", ".join(shown + ["..."] * (len(runs) > 12))
