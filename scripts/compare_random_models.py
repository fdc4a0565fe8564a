#!/usr/bin/env python3
"""Run random ONNX models on graphc, ONNX Runtime and onnx's reference evaluator.

A case is named FAMILY/SEED. A batch goes through the families in rounds, and takes each one's seeds
in order. docs/onnx.md explains the verdicts.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from random_models.case import draw_case
from random_models.coverage import all_features, without_family
from random_models.engines import Settings
from random_models.families import FAMILIES
from random_models.judge import Verdict
from random_models.workers import Task, judge_all


def batch(families: list[str], first: int) -> Iterator[Task]:
    seeds = {name: itertools.count(first) for name in families}
    turns = [name for name in families for _ in range(FAMILIES[name].share)]
    return (Task(name, next(seeds[name])) for name in itertools.cycle(turns))


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="FAMILY/SEED", help="run and print these instead of a batch")
    add("--count", type=int, default=1000, help="cases in the batch")
    add("--first", type=int, default=0, help="each family's first seed")
    add("--family", nargs="+", choices=FAMILIES, default=list(FAMILIES), metavar="NAME")
    add("--jobs", type=int, default=1, help="worker processes")
    add("--threads", type=int, default=1, help="graphc's threads in each")
    add("--isa", help="cap graphc's instruction set")
    add("--both", action="store_true", help="ask the reference even where ONNX Runtime agrees")
    add("--cover", action="store_true", help="fail unless every attribute and type was judged")
    add("--save", type=Path, metavar="FOLDER", help="write named cases and findings here")
    add(
        "--verbose",
        action="store_true",
        help="list overruled and unjudged cases, and slow families",
    )
    return parser.parse_args()


def main() -> int:
    args = arguments()
    named = [Task(name, int(seed)) for name, seed in (case.split("/") for case in args.cases)]
    tasks = named or itertools.islice(batch(args.family, args.first), args.count)
    tally: Counter[Verdict] = Counter()
    seconds: defaultdict[str, float] = defaultdict(float)
    unseen = all_features()
    for report in judge_all(tasks, Settings(args.threads, args.isa, args.both), args.jobs):
        task, verdict = report.task, report.ruling.verdict
        tally[verdict] += 1
        seconds[task.family] += report.seconds
        if verdict != Verdict.UNJUDGED:
            unseen -= report.features
        if named:
            print(draw_case(task.family, task.seed))
        if named or verdict.is_finding or (args.verbose and verdict != Verdict.PASSED):
            name = f"{task.family}/{task.seed}"
            print(f"{verdict.name.lower()}: {name}: {report.ruling.reason}", flush=True)
        if args.save and (named or verdict.is_finding):
            draw_case(task.family, task.seed).save(args.save / f"{task.family}-{task.seed}")

    gaps = {"no family": without_family(), "never judged": sorted(unseen) if args.cover else []}
    for title, names in gaps.items():
        if names:
            print(f"{title}: {', '.join(names)}")
    if args.verbose:
        slowest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:10]
        print("slowest:", ", ".join(f"{name} {seconds[name]:.1f} s" for name in slowest))
    counts = ", ".join(f"{tally[verdict]} {verdict.name.lower()}" for verdict in Verdict)
    print(f"{counts} of {tally.total()}, in {sum(seconds.values()):.0f} s of CPU time")
    return int(any(gaps.values()) or any(verdict.is_finding for verdict in +tally))


if __name__ == "__main__":
    sys.exit(main())
