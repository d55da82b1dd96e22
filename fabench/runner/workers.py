"""Which process a kernel runs in. The built-in ones share one; a user's function has its own, as has a revision."""

from collections.abc import Callable, Iterable, Mapping

from fabench.revisions.checkout import Revision
from fabench.runner.process import Worker
from fabench.suite import Suite

_Home = tuple[Revision | None, str | None]
_SHARED: _Home = (None, None)


class Workers:
    """`revisions` gives the one that a kernel is taken from. `start` makes a worker, as `Worker` does."""

    def __init__(
        self, suite: Suite, device: str | None, revisions: Mapping[str, Revision], start: Callable[..., Worker]
    ) -> None:
        self._suite = suite
        self._device = device
        self._revisions = revisions
        self._start = start
        self._running: dict[_Home, Worker] = {}
        self.started = 0
        self.apart = True  # False where the GPU takes only one process

    def of(self, kernel: str | None) -> Worker:
        """Starts one where there is none, or where the last was lost. None stands for the built-in kernels."""
        home = self._home(kernel)
        if home not in self._running or not self._running[home].usable:
            self._running[home] = self._start(self._suite, self._device, home[0], pauses=home != _SHARED)
            self.started += 1
        return self._running[home]

    def gather(self, kernels: Iterable[str]) -> dict[Worker, tuple[str, ...]]:
        """Each worker with its kernels. They all start before any is waited for."""
        groups: dict[Worker, tuple[str, ...]] = {}
        for kernel in kernels:
            worker = self.of(kernel)
            groups[worker] = (*groups.get(worker, ()), kernel)
        return groups

    def keep_only(self, kernels: Iterable[str]) -> None:
        """Ends the processes of other users' kernels, each of which holds a CUDA context."""
        for home in self._running.keys() - {_SHARED, *map(self._home, kernels)}:
            self._running.pop(home).close()

    def close(self) -> None:
        for worker in self._running.values():
            worker.close()

    def _home(self, kernel: str | None) -> _Home:
        if kernel is None or not self.apart:
            return _SHARED
        spec = self._suite.kernel(kernel)
        return self._revisions.get(kernel), (spec.variant_of or kernel) if spec.call else None
