"""Medians of samples that are taken side by side."""

import random
from collections.abc import Callable
from statistics import median

Sampler = Callable[[], float]


def medians(rounds: int, *samplers: Sampler) -> list[float]:
    """Takes one sample from each in every round, after a tenth as many rounds of warm-up.

    The kernel frees a sandbox's namespaces after it has exited, which slows whatever runs next. So
    the order within a round is shuffled.
    """
    warm_up = max(1, rounds // 10)
    samples: list[list[float]] = [[] for _ in samplers]
    turns = list(zip(samplers, samples, strict=True))
    shuffler = random.Random(0)
    for _ in range(warm_up + rounds):
        shuffler.shuffle(turns)
        for sampler, taken in turns:
            taken.append(sampler())
    return [median(taken[warm_up:]) for taken in samples]
