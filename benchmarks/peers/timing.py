"""The timers that both this library and the peers are measured with."""

import time
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any, NamedTuple

MAX_RUNS, MAX_ROUNDS = 50, 15
MAX_INTERLEAVING_SECONDS = 18
MIN_SAMPLE_SECONDS = 0.1
IDLE_SECONDS = 0.05
"""Precedes each sample, so that the previous library's worker threads stop spinning."""
SCREENING_SECONDS = 4
MIN_SCREENING_ROUNDS = 3
"""In a single round, a change in the machine's speed can select a slower peer."""
REDUCED_PRECISIONS = ("bfloat16", "int8")
"""A peer's name ends in its precision, unless that is float32."""

type PeerTimes = dict[str, tuple[str, float]]
"""For each precision, the name and the seconds of the fastest peer."""

_selected_peers: dict[str, Callable[[], Any]] = {}
"""The calls of the fastest peers in this process's last ``time_baselines``, by precision."""


class Timing(NamedTuple):
    """The result of ``time_function``."""

    seconds: float  # of the fastest run
    first_seconds: float  # of the warm-up call, which may have had a smaller input
    result: Any
    call: Callable[[], Any] | None = None  # repeats the timed call


class Baseline(NamedTuple):
    """The result of ``time_baselines``."""

    times: PeerTimes
    result: Any  # of the fastest float32 peer
    candidates: Mapping[str, float | str] = {}  # each peer's screening seconds, or its error
    sample_peer: Callable[[str], float] | None = None  # as ``sample_selected_peer``

    def get_times_per_item(self, item_count: int) -> PeerTimes:
        """Return ``times`` with the seconds divided by ``item_count``."""
        return {key: (name, seconds / item_count) for key, (name, seconds) in self.times.items()}


def time_function(
    function: Callable[[Any], Any],
    argument: Any,
    warm_up_argument: Any = None,
    time_budget_seconds: float = 0.5,
) -> Timing:
    """Time ``function(argument)`` repeatedly, until the runs total ``time_budget_seconds``.

    One call precedes them, on ``warm_up_argument`` or else on ``argument``.
    """
    start = time.perf_counter()
    function(argument if warm_up_argument is None else warm_up_argument)
    first_seconds = time.perf_counter() - start
    call = partial(function, argument)
    durations, result = _repeat_call(call, time_budget_seconds)
    return Timing(min(durations), first_seconds, result, call)


def sample_call(call: Callable[[], Any]) -> float:
    """Return the median seconds of consecutive calls that total ``MIN_SAMPLE_SECONDS``."""
    time.sleep(IDLE_SECONDS)
    return median(_repeat_call(call, MIN_SAMPLE_SECONDS)[0])


def sample_selected_peer(precision: str) -> float:
    """Apply ``sample_call`` to the peer that the last ``time_baselines`` selected."""
    return sample_call(_selected_peers[precision])


def interleave_samples(
    samplers: Mapping[str, Callable[[], float]], time_budget_seconds: float, min_rounds: int = 1
) -> dict[str, float]:
    """Call each sampler once per round until the budget is spent, and return their medians.

    A drift in the machine's speed thus affects all of them equally. Until ``min_rounds`` are
    complete, the budget is ``MAX_INTERLEAVING_SECONDS``.
    """
    start = time.perf_counter()
    rounds: list[list[float]] = []
    while len(rounds) < MAX_ROUNDS:
        rounds.append([sample() for sample in samplers.values()])
        limit = time_budget_seconds if len(rounds) >= min_rounds else MAX_INTERLEAVING_SECONDS
        if time.perf_counter() - start >= limit:
            break
    return dict(zip(samplers, map(median, zip(*rounds, strict=True)), strict=True))


def time_baselines(
    peers: Mapping[str, Callable[[Any], Any]],
    argument: Any,
    screening_input: Any = None,
    *,
    needs_warm_up: bool = True,
) -> Baseline:
    """Find the fastest peer at each precision. A peer that raises an error is reported as such.

    Args:
        peers: functions of ``argument``, by name.
        argument: the input of the timed calls.
        screening_input: if given, all peers are timed on it, and only the fastest on ``argument``.
        needs_warm_up: whether those peers also get an untimed call on ``argument``.

    Raises:
        RuntimeError: if all float32 peers fail.
    """
    _selected_peers.clear()
    first_input = argument if screening_input is None else screening_input
    samplers, results, errors = {}, {}, {}
    for name, function in peers.items():
        try:
            results[name] = function(first_input)  # This also compiles.
            samplers[name] = partial(sample_call, partial(function, first_input))
        except Exception as error:  # Each runtime has its own exception classes.
            traceback.print_exc()
            errors[name] = " ".join(f"{type(error).__name__}: {error}".split())[:160]
    if "float32" not in map(_parse_precision, samplers):
        raise RuntimeError(f"all float32 peers failed: {errors}")
    screening = (SCREENING_SECONDS, MIN_SCREENING_ROUNDS) if len(samplers) > 1 else (0, 1)
    seconds = interleave_samples(samplers, *screening)

    times: PeerTimes = {}
    for name in sorted(seconds, key=seconds.__getitem__):
        if (precision := _parse_precision(name)) in times:
            continue
        call = _selected_peers[precision] = partial(peers[name], argument)
        durations = [seconds[name]]
        if screening_input is not None:
            if needs_warm_up:
                call()
            durations, results[name] = _repeat_call(call, MIN_SAMPLE_SECONDS)
        times[precision] = name, min(durations)
    return Baseline(times, results[times["float32"][0]], seconds | errors, sample_selected_peer)


def _parse_precision(peer_name: str) -> str:
    return next(filter(peer_name.endswith, REDUCED_PRECISIONS), "float32")


def _repeat_call(call: Callable[[], Any], time_budget_seconds: float) -> tuple[list[float], Any]:
    """Return the seconds of each call, and the last result."""
    durations: list[float] = []
    while len(durations) < MAX_RUNS and sum(durations) < time_budget_seconds:
        start = time.perf_counter()
        result = None  # Frees the previous result before the next is allocated.
        result = call()
        durations.append(time.perf_counter() - start)
    return durations, result
