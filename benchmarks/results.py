"""A file of results that a benchmark fills as it goes, so that a rerun carries on from there."""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from benchmarks.fingerprint import Source, fingerprint

Row = dict[str, Any]


def options_parser(doc: str, name: str, data: bool = True) -> argparse.ArgumentParser:
    """The options that the benchmarks share."""
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    if data:
        parser.add_argument("--data", type=Path, required=True, help="the datasets' folder")
    parser.add_argument("--seeds", nargs="+", default=[1], type=int)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--results", type=Path, default=Path(f"benchmarks/results/{name}.jsonl"))
    return parser


def collect(
    options: argparse.Namespace,
    keys: Sequence[Row],
    measure: Callable[..., Row],
    sources: Callable[..., Iterable[Source]],
) -> pd.DataFrame:
    """One row for each key: from the file if it is there, or else from `measure(**key)`.

    `sources(**key)` lists what makes that row. A stored row counts only while they are unchanged.
    """
    torch.set_num_threads(options.threads)
    path = options.results
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    labels = [k | {"threads": options.threads, "code": fingerprint(sources(**k))} for k in keys]
    rows = []
    for number, (key, label) in enumerate(zip(keys, labels, strict=True), start=1):
        done = map(json.loads, path.read_text().splitlines())
        row = next((row for row in done if label.items() <= row.items()), None)
        if row is None:
            row = label | measure(**key)
            with path.open("a") as file:
                print(json.dumps(row), file=file)
        figures = (f"{k}={v:.4g}" for k, v in row.items() if isinstance(v, float))
        named = (value for value in key.values() if value is not None)
        print(f"[{number}/{len(keys)}]", *named, *figures, flush=True)
        rows.append(row)
    return pd.DataFrame(rows)
