"""Turns a race's measurements into JSON data, and that into Markdown."""

from dataclasses import asdict
from operator import itemgetter
from statistics import median
from typing import Any

import numpy as np

from benchmarks.contenders import BASELINES
from benchmarks.race import Entry
from benchmarks.workloads import Workload

WRONG = 0.01  # An fp32 peer this far from eager computes something else, and sets no baseline.
BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8}

COLUMNS = {
    "precision": ("Precision", "{}"),
    "median_ms": ("Median ms", "{:,.1f}"),
    "speed": ("Speed", "{:.2f}x"),
    "speed_at_any_precision": ("At any precision", "{:.2f}x"),
    "error": ("Relative L2", "{:.1e}"),
    "psnr_db": ("PSNR dB", "{:.1f}"),
    "set_up_s": ("Set-up s", "{:.1f}"),
    "extra_mib": ("Extra MiB", "{:,.0f}"),
    "gpu_mib": ("GPU MiB", "{:,.0f}"),
    "peak_share": ("Share of peak", "{:.0%}"),
}


def summarise(workload: Workload, entries: list[Entry], flops: int, peak_gflops: float, floor: float) -> dict[str, Any]:
    """A lossy contender's samples are counted against its own `min_psnr`, or else against `floor`."""
    rows = [_row(entry, entries[0], flops / (1e9 * peak_gflops), floor) for entry in entries]
    finished = [row for row in rows if "median_ms" in row]
    for row in finished:
        row["narrower"] = BITS[row.setdefault("precision", workload.settings.dtype)] < BITS[workload.settings.dtype]
        exact = workload.settings.dtype == "float32" and not (row["kind"] == "eager" or row["lossy"] or row["narrower"])
        if exact and not row["error"] < WRONG:
            row["failure"] = "its output differs from eager's"
    peers = sorted(
        (row for row in finished if row["kind"] in BASELINES and not (row["failure"] or row["lossy"])),
        key=itemgetter("median_ms"),
    )
    fastest, of_all = next((row for row in peers if not row["narrower"]), rows[0]), next(iter(peers), rows[0])
    for row in finished:
        row["speed"], row["speed_at_any_precision"] = (
            peer["median_ms"] / row["median_ms"] for peer in (fastest, of_all)
        )
    return {
        "workload": workload.name,
        **asdict(workload.settings),
        "size": workload.size,
        "steps": workload.steps,
        "rounds": len(entries[0].seconds),
        "random_weights": workload.random_weights,
        "gflop": flops / 1e9,
        "baseline": fastest["name"],
        "baseline_at_any_precision": of_all["name"],
        "contenders": rows,
    }


def _row(entry: Entry, eager: Entry, seconds_at_peak: float, floor: float) -> dict[str, Any]:
    row = {"name": entry.contender.name, "kind": entry.contender.kind, "heat": entry.heat, "failure": entry.failure}
    if entry.failure or eager.failure or entry.set_up is None:
        return row
    errors, psnrs = zip(*map(_compare, entry.outputs, eager.outputs), strict=True)
    psnrs = [float(psnr) for each in psnrs for psnr in each]
    psnr, floor = min(psnrs), entry.contender.options.get("min_psnr") or floor
    if entry.contender.is_lossy:
        kept = f", {sum(item >= floor for item in psnrs)} of {len(psnrs)} at or above {floor:g} dB"
        row |= {"psnrs_db": [min(item, 999.0) for item in psnrs], "note": f"median {median(psnrs):.1f} dB{kept}"}
    return {
        **row,
        "lossy": entry.contender.is_lossy,
        "sampler": entry.contender.sampler,
        "steps": entry.contender.steps,
        "min_psnr": entry.contender.options.get("min_psnr"),
        "median_ms": 1000 * median(entry.seconds),
        "rounds_ms": [1000 * seconds for seconds in entry.seconds],
        "error": float(np.max(errors)),
        "psnr_db": psnr if np.isfinite(psnr) else None,
        "set_up_s": entry.set_up.seconds,
        "extra_mib": entry.set_up.extra_bytes / 2**20,
        "gpu_mib": entry.device_bytes and entry.device_bytes / 2**20,
        "peak_share": seconds_at_peak / median(entry.seconds),
        **entry.set_up.details,
        "note": "; ".join(filter(None, [row.get("note"), entry.set_up.details.get("note")])),
    }


def _compare(output: np.ndarray, reference: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the relative L2 error, and each sample's PSNR: with a peak of 1 within [0, 1], or else over the range."""
    difference = output.astype(np.float64) - reference
    peak = 1 if reference.min() >= 0 and reference.max() <= 1 else np.ptp(reference)
    with np.errstate(divide="ignore", invalid="ignore"):
        psnrs = 10 * np.log10(peak**2 / np.mean(difference.reshape(len(output), -1) ** 2, axis=1))
        return float(np.linalg.norm(difference) / np.linalg.norm(reference)), psnrs


def format_machine(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"{machine['hardware']}, {machine['threads']} threads, {machine['memory_gib']:.0f} GiB; "
        f"best matrix product {machine['peak_gflops']:.0f} GFLOP/s.\n{versions}.\n"
    )


def format_race(result: dict[str, Any]) -> str:
    rows = result["contenders"]
    in_heats = any(row["heat"] > 1 for row in rows)
    table = [
        ["Contender", *(title for title, _ in COLUMNS.values()), "Notes"],
        ["---", *["---:"] * len(COLUMNS), "---"],
    ]
    for row in rows:
        cells = ["-" if row.get(key) is None else style.format(row[key]) for key, (_, style) in COLUMNS.items()]
        notes = [row["failure"] and f"failed: {row['failure']}", row.get("note"), in_heats and f"heat {row['heat']}"]
        table.append([row["name"], *cells, "; ".join(filter(None, notes)).replace("|", "\\|")])
    switches = "".join(f" --{switch}" for switch in ("latent", "smoke", "full") if result[switch])
    lines = [
        f"### {result['workload']}{switches}\n",
        "{size} px, batch {batch}, {steps} steps, {dtype} on {device}, {gflop:,.1f} GFLOP in eager; ".format(**result)
        + f"{'random' if result['random_weights'] else 'trained'} weights.",
        "Median time and worst error of {rounds} rounds. Speed is relative to {baseline}, the fastest peer whose "
        "products are as precise as {dtype}; at any precision, to {baseline_at_any_precision}.\n".format(**result),
        *(f"| {' | '.join(cells)} |" for cells in table),
    ]
    if in_heats:
        lines.append("\nMemory did not hold all contenders at once: only those of one heat were interleaved.")
    return "\n".join(lines) + "\n"
