"""Fuzzes etude's parsers with mutated and with long, repetitive inputs, under caps on time and memory.

python benchmarks/fuzz.py [--seed N] [--effort SHARE] [TARGET ...]

A fault is an exception that the parser does not document, a warning, a broken invariant, a cap that is reached, or time
or memory that grows much faster than the input. Each is printed with an input that shows it, and the exit status is 1.
"""

import argparse
import contextlib
import json
import logging
import math
import random
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
import tracemalloc
import warnings
from pathlib import Path

from fuzz_targets import targets

MUTATED, STRETCHED = 4000, 800  # inputs of each kind, for a target of ordinary cost
CAP_SECONDS, CAP_BYTES = 2.0, 1 << 30
SHRINK = 8
"""A long input is compared with one this many times shorter. A linear cost falls as much, a quadratic one 64-fold."""
STEEPEST = 3 * SHRINK
NOTICEABLE_SECONDS, NOTICEABLE_BYTES = 0.025, 1 << 24
MOST_SLOW = 3  # faults of cost, after which a target is stretched no further

TOKEN = re.compile(r"</?\w+[=>]|\\[a-zA-Z]+|\\.|`+|\w+|.", re.DOTALL)
ODD_WORDS = [
    *"\0\t\r\n \xa0\ufeff\u2028\ud800\udc80٣²İßé😀\\\"'.,-~/#%0",
    "\u0301\u0316",
    "\\u0000",
    "\\ud800",
    "9" * 30,
]
NESTS = [("[", "]"), ('{"a":', "}"), ("(", ")"), ("{", "}"), ("{a=", "}")]
ODD_VALUES = [
    *map(json.dumps, (None, True, False, 0, -1, 1.5, 1e18, 1e308, math.inf, math.nan, "", "a", "-1", "[")),
    *map(json.dumps, ([], {}, [None], [1], [[]], ["a"], [{}], {"a": 1})),
    *("9" * 400, "9" * 5000, f'"{"9" * 3000}"', f'"{"a" * 300}"', "0x" + "f" * 5000, '"\\ud800"', '"\\u0000"', '"~a"'),
    *(left * depth + "1" + right * depth for left, right in NESTS[:2] for depth in (40, 300, 600, 950)),
    json.dumps("[" + '{"role":' * 2000),
]


class OutOfTime(BaseException):
    """Not an `Exception`, which the code under test may catch."""


class Inputs:
    """Inputs near a target's valid ones, changed by whole tokens of its grammar and by whole values."""

    def __init__(self, target, rng):
        self.rng, self.seeds = rng, [TOKEN.findall(seed) for seed in target.seeds]
        own = sorted({token for seed in self.seeds for token in seed})
        self.vocabularies = [own, own, target.words.split(" ") if target.words else own, ODD_WORDS]

    def mutated(self):
        tokens = list(self.rng.choice(self.seeds))
        for _ in range(self.rng.choice((1, 1, 2, 3, 6))):
            start, end = self._span(tokens)
            match self.rng.randrange(6):
                case 0:
                    del tokens[start:end]
                case 1:
                    tokens.insert(start, self._word())
                case 2:
                    tokens[start:end] = [self._word()]
                case 3:
                    other = self.rng.choice(self.seeds)
                    tokens[start:start] = other[slice(*self._span(other, longest=12))]
                case _:
                    before, after = self._around_value(tokens)
                    tokens = [*TOKEN.findall(before), self.rng.choice(ODD_VALUES), *TOKEN.findall(after)]
        return "".join(tokens)

    def stretched(self):
        """Parts for `spelt`: fixed texts, and between them texts to repeat."""
        tokens = self.rng.choice(self.seeds)
        if self.rng.random() < 0.15:
            (before, after), (left, right) = self._around_value(tokens), self.rng.choice(NESTS)
            return [before, left, "1", right, after]
        if self.rng.random() < 0.25 and len(spans := list(self._values(text := "".join(tokens)))) > 1:
            return self._two_values_stretched(text, sorted(spans[:2]))
        parts, done = [], 0
        for start, end in sorted(self._span(tokens, longest=8) for _ in range(self.rng.choice((1, 1, 2)))):
            line = "".join(tokens[start:]).split("\n")[:2][-1] + "\n"
            units = ["".join(tokens[start:end]), self._word(), self._word(), self._word() + self._word(), line]
            unit = self.rng.choice(units) or " "
            parts += ["".join(tokens[done:start]), f"§{unit}" if self.rng.random() < 0.2 else unit]
            done = start
        return [*parts, self.rng.choice(["", self._word()]) + "".join(tokens[done:]) * (self.rng.random() < 0.85)]

    def _two_values_stretched(self, text, spans):
        """A string grows or a value gains siblings, twice over, since a cost may be the product of the two."""
        parts, done = [], 0
        for start, end in spans:
            grows = text[start] == '"' and self.rng.random() < 0.7
            parts += [text[done : start + grows], "A" if grows else f"{text[start:end]}, "]
            done = start + grows
        return [*parts, text[done:]]

    def _word(self):
        return self.rng.choice(self.rng.choice(self.vocabularies)) + " " * (self.rng.random() < 0.2)

    def _span(self, tokens, longest=3):
        start = self.rng.randint(0, len(tokens))
        return start, start + self.rng.randint(1, longest)

    def _around_value(self, tokens):
        """The text on both sides of some number, string, list or object."""
        text = "".join(tokens)
        start, end = next(self._values(text), (len(text), len(text)))
        return text[:start], text[end:]

    def _values(self, text):
        """Where each begins and ends, in random order."""
        starts = [match.end() for match in re.finditer(r"[:=,\[>] *+(?=[\w\"\[{])", text)]
        for start in self.rng.sample(starts, len(starts)):
            with contextlib.suppress(ValueError, RecursionError):
                yield start, json.JSONDecoder().raw_decode(text, start)[1]


def spelt(parts, length, more=0):
    """About `length` characters, and `more` repeats. A § counts the repeats, so that keys and names can differ."""
    fixed, units = parts[::2], parts[1::2]
    count = length // sum(len(unit) + 3 * unit.count("§") for unit in units) + more
    runs = ["".join(unit.replace("§", str(n)) for n in range(count)) if "§" in unit else unit * count for unit in units]
    return "".join(text + run for text, run in zip(fixed, [*runs, ""], strict=True))


def seconds(target, text):
    """The CPU time of one reading. Raises whatever the target does not document."""
    start = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, CAP_SECONDS)
    try:
        with contextlib.suppress(*target.refusals):
            target.read(text)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return time.process_time() - start


def peak_bytes(target, text):
    tracemalloc.start()
    try:
        with contextlib.suppress(*target.refusals):
            target.read(text)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def growth_fault(target, parts, length):
    long = spelt(parts, length)
    if seconds(target, long) < NOTICEABLE_SECONDS:  # Too soon to have filled much memory, either.
        return None
    # An odd and an even number of quotes go different ways through a parser.
    short = max((spelt(parts, length // SHRINK, more) for more in (0, 1)), key=lambda text: seconds(target, text))
    if all(seconds(target, long) > max(STEEPEST * seconds(target, short), NOTICEABLE_SECONDS) for _ in range(3)):
        return "cost: time grows faster than the input"
    if peak_bytes(target, long) > max(STEEPEST * peak_bytes(target, short), NOTICEABLE_BYTES):
        return "cost: memory grows faster than the input"
    return None


def fault_in(trial, *arguments):
    """What went wrong, named so that one cause has one name."""
    try:
        result = trial(*arguments)
    except (OutOfTime, MemoryError) as error:
        return f"cost: {type(error).__name__}"
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = [frame for frame in frames if re.search(r"/etude/|fuzz_targets", frame.filename)][-1]
        return f"{type(error).__name__} in {Path(frame.filename).name}:{frame.name}"
    return result if isinstance(result, str) else None


def fuzz(name, target, seed, effort):
    """How many inputs were tried, and the shortest that shows each fault."""
    for valid in target.seeds:  # A seed that is refused would leave its mutations nothing to reach.
        target.read(valid)
    inputs, found, tried, slow = Inputs(target, random.Random(f"{seed} {name}")), {}, 0, 0

    def note(fault, shown):
        if fault:
            found[fault] = min(found.get(fault, shown), shown, key=len)

    for _ in range(math.ceil(MUTATED * effort * target.effort)):
        text, tried = inputs.mutated(), tried + 1
        note(fault_in(seconds, target, text), ascii(text))
    for _ in range(math.ceil(STRETCHED * effort * target.effort) if target.lengths else 0):
        parts, length, tried = inputs.stretched(), inputs.rng.choice(target.lengths), tried + 1
        note(fault := fault_in(growth_fault, target, parts, length), f"spelt({parts!a}, {length})")
        if (slow := slow + str(fault).startswith("cost")) == MOST_SLOW:
            break
    return tried, found


def set_caps():
    def interrupt(*_):
        raise OutOfTime

    def complain(warning, *_):
        raise AssertionError(warning)

    signal.signal(signal.SIGPROF, interrupt)
    warnings.showwarning = complain
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + CAP_BYTES, resource.getrlimit(resource.RLIMIT_AS)[1]))


def main():
    logging.getLogger("etude").setLevel(logging.ERROR)  # The notes on skipped titles are no faults.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TARGET", help="the start of some targets' names; by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--effort", type=float, default=1.0, help="scales the number of inputs")
    options = parser.parse_args()
    tried, faults = {}, {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), targets() as every:
        if not (names := [name for name in every if name.startswith(tuple(options.names) or "")]):
            parser.error(f"the targets are: {', '.join(every)}")
        set_caps()
        for name in names:
            start = time.process_time()
            tried[name], found = fuzz(name, every[name], options.seed, options.effort)
            print(f"{name}: {tried[name]} inputs, {time.process_time() - start:.1f} s", file=sys.stderr)
            for fault, shown in found.items():
                print(f"  {fault}: " + re.sub(r"(.{1,9}?)\1{30,}", r"\1\1\1…", shown)[:600], file=sys.stderr)
                faults.setdefault(name, []).append(fault)
    totals = {"targets": len(tried), "inputs": sum(tried.values()), "faults": sum(map(len, faults.values()))}
    print(json.dumps({"seed": options.seed, **totals, "found": faults}))
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
