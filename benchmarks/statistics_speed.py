"""Time the statistics, and show what early stop saves: python benchmarks/statistics_speed.py"""

import random
import time
from collections import Counter

from pytest_reeval.results.statistics.early_stop import sequential_verdict
from pytest_reeval.results.statistics.effort import compare_effort
from pytest_reeval.results.statistics.lift import compare_rates
from pytest_reeval.results.statistics.planning import runs_to_settle
from pytest_reeval.results.statistics.rates import Tally, pass_all_k, pass_at_k, wilson

UNDECIDED = "can't tell yet"
VARIANTS, MEASURES = 2, 4
CASES, ROUNDS, TRIALS = 5, 20, 4000


def time_a_report(cases, runs):
    """Seconds for every cell's rates, and every lift and effort, by case and over all cases."""
    rng = random.Random(0)

    def cell(rate):
        tally = Tally(sum(rng.random() < rate for _ in range(runs)), runs)
        return tally, [[rng.lognormvariate(3, 1) for _ in range(runs)] for _ in range(MEASURES)]

    rates = [rng.uniform(0.2, 0.8) for _ in range(cases)]
    control, *variants = ([cell(rate) for rate in rates] for _ in range(1 + VARIANTS))

    start = time.process_time()
    for arm in (control, *variants):
        for tally, _ in arm:
            wilson(tally), pass_at_k(tally, 3), pass_all_k(tally, 3)
    for variant in variants:
        every = list(zip(control, variant, strict=True))
        for group in [every, *([case] for case in every if cases > 1)]:
            pairs = [(c[0], v[0]) for c, v in group]
            compare_rates(pairs, comparisons=VARIANTS, sequential=True)
            runs_to_settle(pairs, comparisons=VARIANTS)
            for measure in range(MEASURES):
                compare_effort([(c[1][measure], v[1][measure]) for c, v in group])
    return time.process_time() - start


def trial(rng, gain):
    """One run: whether the fixed design decides, whether early stop does, and its rounds."""
    rates = [0.5 - gain / 2 + rng.uniform(-0.2, 0.2) for _ in range(CASES)]
    rounds = [[(rng.random() < r, rng.random() < r + gain) for r in rates] for _ in range(ROUNDS)]
    pairs = [
        tuple(Tally(sum(arm), ROUNDS) for arm in zip(*case, strict=True))
        for case in zip(*rounds, strict=True)
    ]
    fixed = compare_rates(pairs).verdict != UNDECIDED
    signs = Counter()
    for used, outcomes in enumerate(rounds, 1):
        signs.update(variant - control for control, variant in outcomes)
        if sequential_verdict(signs[1], signs[-1]) != UNDECIDED:
            return fixed, True, used
    return fixed, compare_rates(pairs, sequential=True).verdict != UNDECIDED, ROUNDS


def main():
    for cases, runs in ((200, 20), (1, 5000)):
        print(
            f"{cases} cases x {runs} runs x {1 + VARIANTS} arms: {time_a_report(cases, runs):.2f}s"
        )

    print(f"\n{CASES} cases, up to {ROUNDS} rounds, {TRIALS} trials a row\n")
    print("| True lift | Verdicts, fixed runs | Verdicts, early stop | Mean rounds | Saved |")
    print("|---|---|---|---|---|")
    rng = random.Random(0)
    for gain in (0, 0.1, 0.2, 0.3, 0.5):
        trials = [trial(rng, gain) for _ in range(TRIALS)]
        fixed, early, used = (sum(column) / TRIALS for column in zip(*trials, strict=True))
        cells = f"{fixed:.1%} | {early:.1%} | {used:.1f} | {1 - used / ROUNDS:.0%}"
        print(f"| {gain * 100:.0f} points | {cells} |")


if __name__ == "__main__":
    main()
