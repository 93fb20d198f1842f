"""What the first traced batches agree on."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ext._utils.devices import read_numbers, squared_norm
from lightning_ext._utils.state import in_rerun
from lightning_ext.callbacks._check import Finding
from lightning_ext.callbacks._tracing._anatomy import Anatomy
from lightning_ext.callbacks._tracing._causes import Diagnosis
from lightning_ext.callbacks._tracing._graph import peak
from lightning_ext.callbacks._tracing._inventory import Site, UserLines, place
from lightning_ext.callbacks._tracing._trace import Trace, running_trace
from lightning_ext.callbacks.loss_check._messages import Sign, finding_of
from lightning_ext.callbacks.loss_check._rules import IdleParts, signs_at
from lightning_ext.callbacks.loss_check._targets import signs_in_targets

_STEPS, _MOST_WATCHED = 4, 4


class FirstSteps:
    """Keeps the signs that every traced batch shows: what one batch alone shows may be chance.

    Attributes:
        heads: Where the last layers run, if the loss is mostly about targets from the batch.
        has_moving_target: Whether the loss is not meant to fall, as in Q-learning.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.heads: set[Site] = set()
        self.has_moving_target = False
        self._model, self._optimizers = model, optimizers
        self._trace: Trace | None = None
        self._lines: UserLines | None = None
        self._batch: object = None  # while it is traced
        self._batches: list[list[Sign]] = []
        self._non_finite: list[Sign] = []
        self._sums: list[Tensor] = []  # each loss, and the squares of the gradients after it
        self._clearing = {optimizer: ClearingWatch(optimizer) for optimizer in optimizers}
        self._uncleared: list[Sign] = []

    @property
    def watches_clearing(self) -> bool:
        """Whether an optimizer's steps are still to be seen."""
        return not all(watch.is_done for watch in self._clearing.values())

    def start_batch(self, batch: object, *, traced: bool) -> None:
        self._lines, self._sums = UserLines(self._model), []
        self._trace = running_trace(self._model, self._optimizers, batch) if traced else None
        self._batch = batch if traced else None

    def note_loss(self, loss: Tensor, *, ends_forward: bool) -> None:
        if self._trace is not None:
            self._trace.note_loss(loss)
            if ends_forward:
                self._trace.stop_forward()
            self._sums.append(loss.detach().sum())

    def note_gradients(self) -> None:
        if self._trace is not None and self._sums:
            gradients = [p.grad for p in self._model.parameters() if p.grad is not None]
            self._sums.append(squared_norm(gradients, self._sums[0].device))

    def note_step(self, optimizer: Optimizer) -> None:
        watch = self._clearing.get(optimizer)
        if watch is None or watch.is_done or self._lines is None:
            return
        watch.note_step()
        if watch.never_cleared:
            site = Site("step", "", *self._lines.find()[:2])
            evidence = f"each step of {type(optimizer).__name__} adds to the gradients of the last"
            self._uncleared.append(Sign("gradients_not_cleared", site, "clear", evidence))

    def end_batch(self) -> None:
        trace, self._trace, self._lines = self._trace, None, None
        if trace is None:
            return
        trace.stop()
        batch, self._batch = self._batch, None
        if trace.failed or not trace.tracker.losses:
            return
        diagnosis, sums = Diagnosis(trace.tracker), read_numbers(self._sums)
        signs: list[Sign] = []
        for lineage, _ in trace.tracker.losses:
            anatomy = Anatomy(lineage.operation)
            signs += (sign for op in anatomy.tail for sign in signs_at(op, diagnosis))
            signs += (sign for op in anatomy.tail for sign in signs_in_targets(op, batch))
            signs += IdleParts(trace.tracker, diagnosis).signs(anatomy)
            self.has_moving_target |= anatomy.has_moving_target
            if _can_be_held_against_a_constant(anatomy, diagnosis):
                self.heads |= {head.site for head in anatomy.heads}
        by_line = {(sign.site.file, sign.site.line): sign for sign in reversed(signs)}
        self._batches.append(list(reversed(by_line.values())))
        # With no gradient at all, it is the mean of a batch that has nothing to count.
        is_loss_alone = not math.isfinite(sum(sums[::2])) and 0 < sum(sums[1::2]) < math.inf
        if is_loss_alone and (cause := diagnosis.non_finite()) and cause.site:
            where = f"`{cause.site.operation}` {place(cause.site)}"
            evidence = (
                f"{cause.source} holds it at {where}"
                if cause.source
                else f"it first appears at {where}"
            )
            self._non_finite.append(Sign("non_finite_loss", cause.site, "domain", evidence))

    def close(self) -> None:
        """Remove every hook."""
        if self._trace is not None:
            self._trace.stop()
        self._trace = self._lines = self._batch = None
        for watch in self._clearing.values():
            watch.close()

    def _agreed(self) -> list[Sign]:
        first, *later = self._batches or [[]]
        agreed = []
        for sign in first:
            same = [other for signs in later for other in signs if other == sign]
            if sign.number is not None and len({s.number for s in (sign, *same)}) <= max(
                len(later), 1
            ):
                continue
            if len(same) == len(later) and (later or sign.kind != "layer_made_anew"):
                agreed.append(sign)
        return agreed

    def findings(self) -> list[Finding]:
        """Return what is certain by now."""
        certain = [sign for sign in self._agreed() if sign.certain]
        # Once may be a batch with nothing to count. And a wrong input is the better explanation.
        twice = [
            sign for sign in dict.fromkeys(self._non_finite) if self._non_finite.count(sign) > 1
        ]
        return list(map(finding_of, (certain or twice[:1]) + self._uncleared[:1]))

    def doubts(self) -> list[Sign]:
        """Return what may be meant."""
        return [sign for sign in self._agreed() if not sign.certain]


def _can_be_held_against_a_constant(anatomy: Anatomy, values: Diagnosis) -> bool:
    terms = (term for addition in anatomy.sums() for term in addition.parents)
    penalty = sum(values.peak(term) for term in terms if term.shape == () and not term.from_batch)
    # Beside a large penalty on the weights, any gain looks slight.
    is_mostly_penalty = penalty > values.peak(anatomy.loss) / 2
    return anatomy.is_supervised and not anatomy.has_bypass and not is_mostly_penalty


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
        if not in_rerun():
            (found := self._found[id(parameter)]).append(0.0)
            with suppress(Exception):  # this is the user's backward pass
                found[-1] = 0.0 if parameter.grad is None else peak(parameter.grad)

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
