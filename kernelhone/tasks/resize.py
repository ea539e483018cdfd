"""Chooses the other sizes at which a task is checked, without allocating the declared ones."""

import math
from collections.abc import Callable, Iterable, Iterator

from kernelhone.errors import TaskError
from kernelhone.records.task import Sizes
from kernelhone.tasks.footprint import Footprint, of_call, of_inputs
from kernelhone.tasks.load import Task
from kernelhone.tasks.roles import Roles

# Budgets, as loads: see `Footprint.load`.
SMALL = 1 << 15
MEDIUM = 1 << 18
LARGE = 1 << 20
MOST = 1 << 26
# Sizes stop at the first of these, and go lower only if they must.
_FLOORS = (16, 4, 2)
_LONG = 256
_WORTHWHILE = 0.95  # a halving that leaves more than this share only weakens the check


class Resizer:
    def __init__(self, task: Task, declared: Sizes) -> None:
        self.task, self.declared = task, declared
        self._roles = Roles(task, declared)
        self._seen: dict[tuple[int, ...], Footprint | TaskError] = {}
        self._needs_values = False

    def footprint(self, sizes: Sizes) -> Footprint:
        key = tuple(sizes[name] for name in self.declared)
        if key not in self._seen:
            try:
                self._seen[key] = self._probe(sizes)
            except TaskError as error:
                self._seen[key] = error
        if isinstance(found := self._seen[key], TaskError):
            raise found
        return found

    def load(self, sizes: Sizes) -> float:
        """Infinite where the reference does not work at these sizes."""
        try:
            return self.footprint(sizes).load
        except TaskError:
            return math.inf

    def shrunk(self, budget: int, keeping: Iterable[str] = ()) -> Sizes:
        """Halve sizes until the load fits or nothing helps: all together, then in turn."""
        if self.load(self.declared) <= budget:
            return self.declared
        names = [name for name in self._roles.resizable if name not in keeping]
        sizes = self._scaled(names, budget)
        for floor in _FLOORS:
            sizes = self._trimmed(sizes, names, budget, floor)
        return sizes

    def odd(self, sizes: Sizes) -> Sizes:
        """Round each size down to an odd one, and equal sizes to different ones, where the task allows."""
        names = [name for name in self._roles.resizable or self._roles.free if sizes[name] > 3]
        if self._reshapes(sizes, together := self._each_odd(sizes, names)):
            return together
        for group in [[name] for name in names] + self._equal(names):
            if all(sizes[name] % 2 == 0 for name in group):
                options = (_odd_below(sizes[group[0]], sizes.values()), sizes[group[0]] - 1)
                changes = (self._changed(sizes, group, lambda _, n=n: n) for n in options)
                sizes = next((changed for changed in changes if self._reshapes(sizes, changed)), sizes)
        # What must stay a multiple of something can at least stop being a power of two.
        rest = [name for name in names if sizes[name] % 4 == 0]
        for group in [rest, *([name] for name in rest)]:
            changed = self._changed(sizes, group, lambda size: size if size % 3 == 0 else size // 4 * 3)
            sizes = changed if self._reshapes(sizes, changed) else sizes
        return sizes

    def wide(self) -> Iterator[Sizes]:
        """Sizes that keep long axes long, since kernels take other paths there."""
        if self.load(self.declared) <= LARGE:
            yield self.declared
            return
        batch = {shape[0] for shape in self.footprint(self.declared).shapes[:1] if len(shape) > 1}
        axes = [name for name in self._roles.resizable if self.declared[name] > _LONG]
        if first := next((name for name in axes if self.declared[name] in batch), None):
            axes.remove(first)
        if not axes or self.load(narrow := self.shrunk(0)) > LARGE:
            return
        for name in sorted(axes, key=lambda name: -self.declared[name])[:2]:
            size = self.declared[name]
            tied = [other for other in self._roles.resizable if self.declared[other] == size]
            options = (
                self._roles.settled(narrow | dict.fromkeys(names, size >> shift))
                for shift in range((size // _LONG).bit_length())
                for names in ([name], tied)
            )
            if found := next((sizes for sizes in options if not self._excess(sizes, LARGE)), None):
                yield found

    def batch_only(self) -> Iterator[Sizes]:
        """Sizes with one constant cut, then with the constructor's kept, for kernels that specialise."""
        for name in self._roles.resizable:
            yield self._roles.settled(self.declared | {name: 2})
        yield self.shrunk(SMALL, keeping=self._roles.constructing)

    def _scaled(self, names: list[str], budget: int) -> Sizes:
        """The best that keeps the sizes' ratios. Small sizes are the cheapest to probe, so they go first."""
        ladder = [self.declared]
        while (lower := self._halved(ladder[-1], names, _FLOORS[0])) != ladder[-1]:
            ladder.append(lower)
        best, least = self.declared, math.inf
        for sizes in reversed(ladder):
            if (excess := self._excess(sizes, budget)) <= least:
                best, least = sizes, excess
            elif excess < math.inf:
                break
        return best

    def _trimmed(self, sizes: Sizes, names: list[str], budget: int, floor: int) -> Sizes:
        """Halve each group of equal sizes in turn, for as long as that helps.

        Equal sizes are usually tied, but not always: a batch may equal a fixed width. So a group that breaks
        the reference is tried size by size, and sizes that break it alone are tried in pairs.
        """
        groups = self._equal(names)
        moves, stuck = list(groups), list[str]()
        while moves and (excess := self._excess(sizes, budget)):
            smaller = self._halved(sizes, move := moves.pop(0), floor)
            if self._excess(smaller, budget) < _WORTHWHILE * excess:
                sizes = smaller
                moves.append(move)
            elif len(move) > 1:
                if move in groups and self._excess(smaller, budget) == math.inf:
                    groups.remove(move)
                    moves += [[name] for name in move]
            elif self.load(smaller) == math.inf:
                moves += [[other, *move] for other in stuck]
                stuck += move
        return sizes

    def _excess(self, sizes: Sizes, budget: int) -> float:
        """Unlike the load, this falls even while some other tensor, such as a weight, cannot shrink."""
        if self.load(sizes) == math.inf:
            return math.inf
        found = self.footprint(sizes)
        if found.degenerates(self.footprint(self.declared)):
            return math.inf
        excess = sum(load - budget for load in found.loads if load > budget)
        return excess if found.outputs else excess * MOST  # any size that has run beats one that has not

    def _each_odd(self, sizes: Sizes, names: list[str]) -> Sizes:
        for name in names:
            if sizes[name] % 2 == 0:
                sizes = sizes | {name: _odd_below(sizes[name], sizes.values())}
        return self._roles.settled(sizes)

    def _reshapes(self, sizes: Sizes, changed: Sizes) -> bool:
        if self._excess(changed, 0) == math.inf:
            return False
        return self.footprint(changed).loads != self.footprint(sizes).loads

    def _equal(self, names: list[str]) -> list[list[str]]:
        values = dict.fromkeys(self.declared[name] for name in names)
        return [[name for name in names if self.declared[name] == value] for value in values]

    def _halved(self, sizes: Sizes, names: list[str], floor: int) -> Sizes:
        return self._changed(sizes, names, lambda size: max(size // 2, min(floor, size)))

    def _changed(self, sizes: Sizes, names: list[str], change: Callable[[int], int]) -> Sizes:
        return self._roles.settled(sizes | {name: change(sizes[name]) for name in names})

    def _probe(self, sizes: Sizes) -> Footprint:
        """Run on the meta device; a reference that reads values has to run for real, once it is small."""
        is_declared = sizes == self.declared
        if not self._needs_values:
            try:
                return of_call(self.task.at(sizes, "meta"), may_be_empty=is_declared)
            except TaskError:
                if not is_declared:
                    raise
                self._needs_values = True
        try:
            unrun = of_inputs(self.task.at(sizes, "meta").inputs().split()[1])
        except TaskError:
            if max(sizes.values(), default=0) > 1024:
                return of_inputs([])._replace(loads=[MOST * sum(sizes.values())])
        else:
            if unrun.load > LARGE:
                return unrun._replace(loads=[MOST + unrun.load])
        return of_call(self.task.at(sizes, "cpu"), may_be_empty=is_declared)


def _odd_below(size: int, taken: Iterable[int]) -> int:
    options = range(size - 1, max(2, size - 8), -2)
    return next((option for option in options if option not in taken), options[0])
