"""Prints a results file: `python -m benchmarks.report FILE`."""

import json
import sys
from collections import Counter
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.rows import MIN_SPEEDUP, TARGETS, Target, rows_behind

Record = dict[str, Any]

_MAX_LISTED = 10

# From NVIDIA's data sheets, for the SXM boards: bytes a microsecond, and dense bf16 operations. Two
# 8-bit operands double that rate, and so does a 2:4 weight.
_MEMORY_RATES = {"NVIDIA H100 80GB HBM3": 3.35e6, "NVIDIA H200": 4.8e6}
_TENSOR_RATE = 989e6


def table(results: Record) -> str:
    rows = results["rows"]
    lines = ["REHEARSAL: these times say nothing about a GPU."] if results["rehearsal"] else []
    lines.append(
        f"{results['device']}, commit {results['commit']}, {len(rows)} of "
        f"{results['planned_rows']} rows. Clock: {results['clock']}."
    )
    lines += _targets(rows, results["device"])
    lines += _section("Other paths", [line(row) for row in rows if not _has_target(row)])
    slow = [row for row in rows if _has_target(row) and (_times_jnp(row) or 1) < MIN_SPEEDUP]
    slow.sort(key=_times_jnp)
    lines += _section(f"Under {MIN_SPEEDUP} times jnp", _first([*map(line, slow)]))
    return "\n".join(lines + _section("Errors", _first(_errors(results))))


def line(row: Record) -> str:
    text = f"{row['case']:24}{row['m']:6}{row['n']:6}{row['k']:6}"
    if not row["ours_us"]:
        return f"{text}  FAILED"
    text += f"{row['ours_us']:10.1f} us"
    if ratio := _times_jnp(row):
        text += f"{ratio:6.2f}x jnp"
    if ratio := _times_peer(row):
        text += f"{ratio:6.2f}x {min(row['peers_us'], key=row['peers_us'].get)}"
    return text


def _times_jnp(row: Record) -> float | None:
    return row["ours_us"] and row["jnp_bf16_us"] and row["jnp_bf16_us"] / row["ours_us"]


def _times_peer(row: Record) -> float | None:
    fastest = min(row["peers_us"].values(), default=None)
    return row["ours_us"] and fastest and fastest / row["ours_us"]


def share_of_limit(row: Record, device: str) -> float | None:
    """The time that memory or the tensor cores need at their nominal rates, over ours."""
    if not row["ours_us"] or device not in _MEMORY_RATES:
        return None
    speedup = (2 if "sparse" in row["case"] else 1) * (2 if row["case"].endswith("8") else 1)
    multiplying = 2 * row["m"] * row["n"] * row["k"] / (speedup * _TENSOR_RATE)
    return max(multiplying, row["bytes"] / _MEMORY_RATES[device]) / row["ours_us"]


def _has_target(row: Record) -> bool:
    return any(target.covers(row["case"], row["m"]) for target in TARGETS)


def _targets(rows: list[Record], device: str) -> list[str]:
    lines = [
        "",
        "Geometric means of our speed, with the target and the number of rows behind each:",
        f"{'case':21}{'tokens':15}{'times plain JAX in bf16':38}"
        f"{'times the fastest peer':38}share of the physical limit",
    ]
    for target in TARGETS:
        own = [row for row in rows if target.covers(row["case"], row["m"])]
        shares = [share for row in own if (share := share_of_limit(row, device))]
        lines.append(_target(target, own) + (f"{geometric_mean(shares):.0%}" if shares else ""))
    return lines


def _target(target: Target, rows: list[Record]) -> str:
    tokens = f"{target.least_tokens} to {target.most_tokens}"
    wanted = max(rows_behind(target), len(rows))
    against_jnp = _mean([*map(_times_jnp, rows)], target.times_jnp_bf16, wanted)
    against_peer = _mean([*map(_times_peer, rows)], target.times_fastest_peer, wanted)
    return f"{target.case:21}{tokens:15}{against_jnp:38}{against_peer:38}"


def _mean(ratios: list[float | None], goal: float, wanted: int) -> str:
    known = [ratio for ratio in ratios if ratio]
    if not known:
        return "not measured"
    mean = geometric_mean(known)
    verdict = "so far " * (len(known) < wanted) + ("misses" if mean < goal else "meets")
    return f"{mean:.2f} {verdict} {goal:.2f} ({len(known)} of {wanted})"


def _errors(results: Record) -> list[str]:
    """One line for each step of each case, ours first."""
    counts, examples = Counter[str](), {}
    for row in [{"case": "start", "errors": results["errors"]}, *results["rows"]]:
        for step, error in row["errors"].items():
            key = f"{step} of {row['case']}"
            counts[key] += 1
            examples.setdefault(key, error.splitlines()[0][:130])
    keys = sorted(counts, key=lambda key: not key.startswith("ours"))
    return [f"{key} ({counts[key]}): {examples[key]}" for key in keys]


def _first(lines: list[str]) -> list[str]:
    more = len(lines) - _MAX_LISTED
    return lines[:_MAX_LISTED] + ([f"and {more} more"] if more > 0 else [])


def _section(title: str, lines: list[str]) -> list[str]:
    return ["", f"{title}:", *lines] if lines else []


if __name__ == "__main__":
    print(table(json.loads(Path(sys.argv[1]).read_text())))
