"""Notice gradients that are never cleared between an optimizer's steps."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ext._core import is_rehearsing, read_numbers
from lightning_ext._diagnosis._tracing._measures import peak

_STEPS, _MOST_WATCHED = 4, 4


class ClearingWatch:
    """Looks at a few of an optimizer's gradients, just before each backward pass adds to them.

    Attributes:
        never_cleared: Whether its first steps have shown that.
        is_done: Whether it has seen enough either way.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.never_cleared = self.is_done = False
        self._steps = 0
        self._found: dict[int, list[Tensor | float]] = defaultdict(list)
        self._stale: set[int] | None = None
        self._hooks = ExitStack()
        self._nodes = []  # a hook lives only as long as its node
        held = [p for group in optimizer.param_groups for p in group["params"]]
        learning = [p for p in held if p.requires_grad and not nn.parameter.is_lazy(p)]
        for parameter in {*learning[:: len(learning) // _MOST_WATCHED + 1], *learning[-1:]}:
            with torch.enable_grad():
                self._nodes.append(torch.autograd.graph.get_gradient_edge(parameter).node)
            self._hooks.enter_context(
                self._nodes[-1].register_prehook(partial(self._look, parameter))
            )

    def _look(self, parameter: Tensor, incoming: object) -> None:
        if not is_rehearsing():
            self._found[id(parameter)].append(
                0.0 if parameter.grad is None else peak(parameter.grad)
            )

    def note_step(self) -> None:
        """Call it before each of the optimizer's steps."""
        found, self._found = self._found, defaultdict(list)
        if self.is_done or not found:
            return
        self._steps += 1
        if self._steps > 1:
            peaks = iter(read_numbers([value for values in found.values() for value in values]))
            stale = {key for key, values in found.items() if all(list(islice(peaks, len(values))))}
            self._stale = stale if self._stale is None else self._stale & stale
        is_stale = self._stale != set()
        self.never_cleared = is_stale and self._steps == _STEPS
        if self.never_cleared or not is_stale:
            self.close()

    def close(self) -> None:
        """Remove the hooks."""
        self.is_done, self._nodes = True, []
        self._hooks.close()
