"""What goes on between the chunks of a run: progress, checkpoints and Ctrl-C."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from tqdm.auto import tqdm

from jbayes._backend.hosts import Hosts
from jbayes.sampling._chains import Chains
from jbayes.sampling._checkpoint import Checkpoint
from jbayes.sampling._settings import Settings

# Between two saves lie at least: these seconds, so many times the last save's time, and this share of the time so far.
_LEAST_SECONDS, _TIMES_A_SAVE, _SHARE_OF_RUN = 1.0, 20, 0.02


class Watch:
    """``pressed`` says that this process got a Ctrl-C, and ``stopped`` that a run has ended early, on every host.

    Progress is counted in the ``num_sets`` data sets of a batch, or else in steps.
    """

    def __init__(self, settings: Settings, num_sets: int | None) -> None:
        self._by_steps, unit = num_sets is None, "step" if num_sets is None else "data set"
        self.hosts, self.pressed, self.stopped = Hosts.of(settings.distributed), False, False
        self.checkpoint = None if settings.checkpoint is None else Checkpoint(settings.checkpoint)
        shown = (sys.stderr.isatty() if settings.progress is None else settings.progress) and not self.hosts.rank
        self.bar = tqdm(
            total=num_sets or 0, unit=unit, desc="Sampling", disable=not shown, delay=settings.progress is None
        )
        self._began = time.monotonic()

    def count_finished(self, num_sets: int) -> None:
        self.bar.update(0 if self._by_steps else num_sets)

    def agree(self, identity: Callable[[], dict[str, str]], **layout: Any) -> dict[str, Any]:
        """Check that the other hosts and the checkpoint are of this call, and return the layout that all will use."""
        if self.checkpoint is None and self.hosts.count == 1:
            return layout
        self.hosts.require_same((found := identity()) | {"having a checkpoint": self.checkpoint is None})
        return self.checkpoint.claim(found, layout, self.hosts) if self.checkpoint else self.hosts.gather(layout)[0]

    @contextlib.contextmanager
    def catching(self, wanted: bool = True) -> Iterator[None]:
        """Ctrl-C ends the run after its chunk, and a second one at once. A handler of the caller's is left alone."""

        def press(*_: Any) -> None:
            if self.pressed:
                raise KeyboardInterrupt
            self.pressed = True

        with self.bar, contextlib.ExitStack() as stack:
            main = threading.current_thread() is threading.main_thread()
            if wanted and main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, press))
            try:
                yield
            except BaseException:
                # Other threads then end their runs too.
                self.pressed = True
                raise

    def drive(self, run: Chains, stage: str) -> None:
        """Take ``run`` to its end, or until Ctrl-C. A batch saves its groups' results, and so not each run's end."""
        whole = self._by_steps
        if self.checkpoint:
            self.checkpoint.restore(run, stage)
            run.hosts.require_same({"what the checkpoint folder holds, which all must see": run.done})
        if whole:
            self.bar.total += run.lengths.total
            self.bar.update(run.done)
        saved, due_at, stop = run.drawn if run.done else 0, time.monotonic() + _LEAST_SECONDS, False

        def signals() -> tuple[bool, bool]:
            return self.pressed, self.checkpoint is not None and time.monotonic() > due_at

        while run.done < run.lengths.total and not stop:
            before = run.done
            stop, due = run.advance(signals)
            self.bar.update(whole * (run.done - before))
            if stop or due or (whole and run.done == run.lengths.total):
                began = time.monotonic()
                run.share()
                if self.checkpoint:
                    self.checkpoint.save(run, stage, saved)
                saved, now = run.drawn, time.monotonic()
                due_at = now + max(_LEAST_SECONDS, _TIMES_A_SAVE * (now - began), _SHARE_OF_RUN * (now - self._began))
        if stop:
            self.stopped = True
