"""Times contenders in turns, and writes the results as Markdown."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

Contenders = dict[str, Callable[[], object]]


def wait_for_idle_threads() -> None:
    """Thread pools spin for a while after their last task, on the cores that the next one needs."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def _turn(call: Callable[[], object], seconds: float) -> float:
    """The median time of a call, after some that wake the threads and fill the caches."""
    wait_for_idle_threads()
    warm_until = time.perf_counter() + seconds / 4
    times: list[float] = []
    while True:
        start = time.perf_counter()
        call()
        end = time.perf_counter()
        if end - start > 4 * seconds:
            return end - start  # long enough for the warming not to count
        if start >= warm_until:
            times.append(end - start)
            if end >= warm_until + seconds:
                return statistics.median(times)


def race(contenders: Contenders, rounds: int, seconds: float = 0.02) -> dict[str, float]:
    """Each contender's seconds for a call: its best turn, as other tenants only ever add time."""
    for call in contenders.values():
        call()
    turns = [{name: _turn(c, seconds) for name, c in contenders.items()} for _ in range(rounds)]
    return {name: min(turn[name] for turn in turns) for name in contenders}


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    result.add_argument("--rounds", type=int, default=15, help="turns for each contender")
    result.add_argument("--only", default="", help="time the rows whose name contains this")
    result.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    return result


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"


def in_words(threads: int) -> str:
    return "1 thread" if threads == 1 else f"{threads} threads"


class Report:
    """Markdown that is printed as it grows, and saved."""

    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"{name}.md"
        self._path.write_text("")
        self.chart_path = self._path.with_suffix(".png")

    def line(self, text: str = "") -> None:
        print(text, flush=True)
        with self._path.open("a") as file:
            file.write(text + "\n")

    def table(self, title: str, columns: Sequence[str]) -> None:
        self.line(f"\n{title}\n")
        self.row(columns)
        self.line("|---" + "|--:" * (len(columns) - 1) + "|")

    def row(self, cells: Iterable[object]) -> None:
        self.line("| " + " | ".join(map(str, cells)) + " |")

    def summary(self, speedups: Sequence[float]) -> None:
        mean = statistics.geometric_mean(speedups)
        self.line(f"\nSpeed-up: geometric mean {mean:.2f}x, lowest {min(speedups):.2f}x.")

    def duels(self, title: str, cases: Iterable[tuple[object, Contenders]], rounds: int) -> None:
        """A table of cases in which the first contender is ours and the second its peer."""
        speedups = []
        for name, contenders in cases:
            if not speedups:
                self.table(title, ["Layer", *contenders, "Speed-up"])
            times = list(race(contenders, rounds).values())
            speedups.append(times[1] / times[0])
            self.row([name, *map(microseconds, times), f"{speedups[-1]:.2f}x"])
        if speedups:
            self.summary(speedups)
