"""How the benchmarks take and print a figure."""

import statistics
import time


def seconds(function, *args, **kwargs):
    began = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - began


def spread(values, unit="", scale=1.0, sign=""):
    """The median, and the range."""
    low, middle, high = (scale * value for value in (min(values), statistics.median(values), max(values)))
    return f"{middle:{sign}.2f}{unit} ({low:{sign}.2f} to {high:{sign}.2f})"
