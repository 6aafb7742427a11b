"""Runs the clients in rounds, and looks at the servers each time that they have come to rest."""

import argparse
import random
import secrets
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from bench.failure import Failure, expect
from soak import holdings
from soak.client import Tally
from soak.scenes import SCENES, Actor
from soak.serve_scenes import Veterans
from soak.servers import Stage, open_stage

ROUNDS = 10
CALLS = 1_000_000
# A server gives free memory back a moment after its last sandbox has ended.
RELEASE_SECONDS = 3

Cast = Callable[[random.Random], Actor]


def rehearse(actor: Actor) -> set[str]:
    """Plays each scene, so that all that a server opens only once is open. Returns its tools."""
    tools = {tool["name"] for tool in actor.client.request("tools/list", {}).result()["tools"]}
    actor.client.call("run_command", command="true")
    for scene, needs_own, _ in SCENES:
        actor.play(scene, needs_own)
    actor.leave()
    return tools


def play_round(cast: Cast, seeds: list[str], is_over: Callable[[], bool]) -> None:
    stopped = threading.Event()

    def play(seed: str) -> None:
        try:
            actor = cast(random.Random(seed))
            while not (stopped.is_set() or is_over()):
                actor.act()
            actor.leave()
        finally:
            stopped.set()

    with ThreadPoolExecutor(len(seeds)) as pool:
        try:
            list(pool.map(play, seeds))
        finally:
            stopped.set()


def soak(stage: Stage, options: argparse.Namespace) -> None:
    calls, scenes, sizes = Tally(), Tally(), holdings.Sizes()
    cast = partial(Actor, stage, Veterans(stage, calls), calls, scenes)
    tools = rehearse(cast(random.Random(options.seed)))
    expect("the tools that no scene calls", sorted(tools - calls.counts.keys()), [])
    time.sleep(RELEASE_SECONDS)
    idle, first_files = holdings.counts(stage), holdings.files(stage)

    def is_over(number: int, began: float) -> bool:
        if options.seconds is None:
            return bool(calls.total * ROUNDS >= options.calls * number)
        return bool(time.monotonic() >= began + options.seconds / ROUNDS)

    for number in range(1, ROUNDS + 1):
        seeds = [f"{options.seed}/{number}/{it}" for it in range(options.clients)]
        play_round(cast, seeds, partial(is_over, number, time.monotonic()))
        held = holdings.come_to_rest(stage, idle)
        time.sleep(RELEASE_SECONDS)
        histories = {"histories of checkpoints": holdings.clean_checkpoints(stage)}
        counts = ", ".join(f"{count} {name}" for name, count in (held | histories).items())
        print(f"round {number}: {calls.total} calls, {sizes.measure(stage)}, {counts}", flush=True)
        if held != idle:
            raise Failure(
                f"at rest the servers hold {held}, and not {idle}; "
                f"they have open {sorted(holdings.open_files(stage))}; "
                f"new on the disk are {sorted(holdings.files(stage) - first_files)}"
            )
    print("Scenes:", ", ".join(f"{count} {name}" for name, count in scenes.counts.most_common()))
    sizes.expect_flat()


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--calls", type=positive, default=CALLS, help=f"by default {CALLS:,}")
    length.add_argument("--seconds", type=positive, help="work for this long instead")
    parser.add_argument("--clients", type=positive, default=32)
    parser.add_argument("--seed", type=int, default=secrets.randbits(32))
    parser.add_argument("flags", nargs="*", help="for `tideyard mcp`, after --")
    options = parser.parse_args()
    goal = f"{options.seconds} s" if options.seconds else f"{options.calls:,} calls"
    print(f"{options.clients} clients for {goal}, with --seed {options.seed}", flush=True)
    try:
        with open_stage(options.flags) as stage:
            soak(stage, options)
    except Failure as failure:
        sys.exit(f"soak: {failure}")
    print("No reply was wrong or lost, nothing was left over, and memory and disk stayed flat.")


main()
