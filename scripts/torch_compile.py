"""Times torch.compile with graphc beside eager mode and Inductor, and checks that they agree.

Each engine has a process of its own, which starts with empty caches. They then take turns, and each
gets the best of its medians. It needs torch, transformers and timm, and Inductor a C++ compiler.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from time import perf_counter, sleep
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FROZEN = {"freezing": True}
ENGINES: dict[str, dict[str, Any] | None] = {
    "eager": None,
    "inductor": {"backend": "inductor"},
    "graphc": {"backend": "graphc"},
    "frozen-inductor": {"backend": "inductor"},
    "frozen-graphc": {"backend": "graphc", "options": FROZEN},
}
LEADS = [
    ("graphc", "eager"),
    ("graphc", "inductor"),
    ("frozen-graphc", "eager"),
    ("frozen-graphc", "frozen-inductor"),
]
MOST_ERROR = 1e-4
"""Of the first result, relative to eager mode's."""

Job = tuple[Any, Callable[[], Any]]
"""A module, and the work that calls it."""


def pretrained(kind: str, name: str) -> Any:
    import torch
    import transformers

    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)


def minilm() -> Job:
    import torch

    model = pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    ids = torch.randint(1000, 20000, (1, 128))
    return model, lambda: model(ids, attention_mask=torch.ones_like(ids)).last_hidden_state


def smollm2() -> Job:
    """32 tokens after a prompt of 32."""
    import torch

    model = pretrained("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct")
    prompt = torch.randint(1000, 20000, (1, 32))
    settings = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False}
    return model, lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)


def whisper_encoder() -> Job:
    import torch

    model, features = pretrained("WhisperModel", "openai/whisper-tiny"), torch.randn(1, 80, 3000)
    return model.encoder, lambda: model.encoder(features).last_hidden_state


def classifier(name: str) -> Job:
    import timm
    import torch

    model, image = timm.create_model(name, pretrained=True), torch.randn(1, 3, 224, 224)
    return model, lambda: model(image)


JOBS: dict[str, Callable[[], Job]] = {
    "minilm": minilm,
    "smollm2": smollm2,
    "whisper-encoder": whisper_encoder,
    "resnet18": partial(classifier, "resnet18.a1_in1k"),
    "mobilenetv3": partial(classifier, "mobilenetv3_large_100.ra_in1k"),
    "vit": partial(classifier, "vit_small_patch16_224.augreg_in21k_ft_in1k"),
}

_work: Callable[[], Any]


def start(job: str, engine: str, threads: int, cache: str) -> tuple[float, NDArray[Any]]:
    """In the engine's process: the seconds from ``torch.compile`` to the first result, and that."""
    global _work
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TMPDIR"] = cache
    os.environ["TORCHINDUCTOR_FREEZING"] = str(int(engine == "frozen-inductor"))
    warnings.filterwarnings("error", "graphc")
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    module, _work = JOBS[job]()
    module.eval()
    begin = perf_counter()
    if keywords := ENGINES[engine]:
        module.forward = torch.compile(module.forward, **keywords)
    result = _work()
    return perf_counter() - begin, result.double().numpy()


def median_milliseconds(seconds: float) -> float:
    _work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        begin = perf_counter()
        _work()
        times.append(perf_counter() - begin)
    # Its threads must be asleep before the next engine's turn.
    sleep(0.2)
    return 1e3 * statistics.median(times)


class Times(NamedTuple):
    first_seconds: dict[str, float]
    milliseconds: dict[str, float]


def measure(job: str, arguments: argparse.Namespace) -> Times:
    times, processes, results = Times({}, {}), {}, {}
    with ExitStack() as stack:
        folder = arguments.cache or stack.enter_context(tempfile.TemporaryDirectory())
        for engine in arguments.engines:
            cache = os.path.join(folder, job, engine)
            os.makedirs(cache, exist_ok=True)
            processes[engine] = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            started = processes[engine].submit(start, job, engine, arguments.threads, cache)
            times.first_seconds[engine], results[engine] = started.result()
            expected = results[arguments.engines[0]]
            error = np.linalg.norm(results[engine] - expected) / np.linalg.norm(expected)
            if not error <= MOST_ERROR:
                raise SystemExit(f"{engine} is off by {error:.2g} on {job}")
        for _ in range(arguments.rounds):
            for engine, process in processes.items():
                ms = process.submit(median_milliseconds, 0.7).result()
                times.milliseconds[engine] = min(ms, times.milliseconds.get(engine, ms))
    return times


def print_table(title: str, rows: dict[str, dict[str, float]], engines: list[str]) -> None:
    pairs = [pair for pair in LEADS if set(pair) <= set(engines)]
    leads = {job: [row[peer] / row[own] for own, peer in pairs] for job, row in rows.items()}
    head = [title, *engines, *(f"{own} over {peer}" for own, peer in pairs)]
    lines = [head, ["---"] * len(head)]
    for job, row in rows.items():
        figures = [f"{row[engine]:.4g}" for engine in engines]
        lines.append([job, *figures, *(f"{lead:.2f}" for lead in leads[job])])
    means = [statistics.geometric_mean(column) for column in zip(*leads.values(), strict=True)]
    lines.append(["geomean", *[""] * len(engines), *(f"{mean:.2f}" for mean in means)])
    print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cache", help="keep the caches here; a second run then starts warm")
    arguments = parser.parse_args()
    times = {job: measure(job, arguments) for job in arguments.jobs}
    print_table("ms", {job: it.milliseconds for job, it in times.items()}, arguments.engines)
    firsts = {job: it.first_seconds for job, it in times.items()}
    print_table("first result, s", firsts, [it for it in arguments.engines if it != "eager"])


if __name__ == "__main__":
    main()
