"""Group parameters by cause, and word each finding: what, which parameters, evidence, fix."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from lightning_ext.callbacks._check import Finding, Kind
from lightning_ext.callbacks._tracing._causes import Cause
from lightning_ext.callbacks._tracing._inventory import Site, owner, place, quoted_line
from lightning_ext.callbacks._tracing._trace import LEAVES_TORCH
from lightning_ext.callbacks.gradient_flow._observer import Reading
from lightning_ext.callbacks.gradient_flow._rules import FLAT_OPERATIONS, Evidence, Suspicion

HEADLINES = {
    "no_gradient": "No gradient reaches {}",
    "zero_gradient": "The gradient is all zero for {}",
    "non_finite_gradient": "NaN or inf is in the gradient of {}",
    "not_in_optimizer": "No optimizer updates {}",
    "not_in_model": "The model no longer has {} of an optimizer",
    "unregistered_layer": "The model does not register {}",
    "not_updating": "Gradients arrive, but nothing changes in {}",
}

_IF_MEANT = (
    "If intended, freeze them with requires_grad_(False), or list them in the check's `exclude`."
)

FIXES = {
    "detach": f"Keep this tensor attached, and detach only what you log. {_IF_MEANT}",
    "copy": (
        "Build it from the tensors with torch.stack, torch.cat, .clone() or .to(), which keep the "
        "graph."
    ),
    "python": "Keep the value a tensor, and use torch operations on it up to the loss.",
    "integer": (
        "Keep it in floating point: give the loss logits or probabilities, not class ids. For a "
        "hard choice use F.gumbel_softmax(hard=True) or a straight-through estimator."
    ),
    "no_grad": f"Move this computation out of the block. {_IF_MEANT}",
    "function": (
        "Pass use_reentrant=False to torch.utils.checkpoint, or give the parameters to the "
        "Function as inputs."
    ),
    "create_graph": "Pass create_graph=True.",
    "unused": f"Use it in computing the loss, or delete it. {_IF_MEANT}",
    "discarded": f"Check that this result is assigned, returned and used in the loss. {_IF_MEANT}",
    "dropped": (
        "Look for a custom backward that returns None, backward(inputs=...), or code that sets "
        "`.grad` to None."
    ),
    "no_backward": "Return the loss from training_step, or call self.manual_backward(loss).",
    "unknown": (
        "Look for detach, .data, .item(), a cast to an integer, a no_grad block or a module that "
        f"is never called. check_gradient_flow on the uncompiled model gives the line. {_IF_MEANT}"
    ),
    "flat": (
        "Its slope is zero everywhere. Use a smooth surrogate, or a straight-through estimator: "
        "x + (f(x) - x).detach()."
    ),
    "dead": (
        "If an activation is dead or saturated, lower the learning rate, check the initialization "
        "and the inputs' scale, or use a leaky one. Otherwise look for a factor or mask that is "
        "always 0."
    ),
    "factor": "Look for a factor or a mask that is always 0 here.",
    "zeros": "Check its input.",
    "one_step": (
        "Check its input. A recurrent layer's hidden weights get zeros if each sequence has "
        "length 1, which a wrong batch_first can cause."
    ),
    "non_finite": (
        "Keep this operation's inputs in its domain: clamp or add an epsilon before log, sqrt, a "
        "norm or a division, and mask before the operation, not after. If values grew over "
        "several steps, lower the learning rate or clip the gradients."
    ),
    "bad_input": "Replace NaN and inf before they enter the model. Masking later is too late.",
    "bad_weights": "The cause is an earlier update or the initialization, and not this line.",
    "plain": "Use nn.ModuleList, nn.ModuleDict or nn.ParameterList in its place.",
    "left_out": f"Add them to an optimizer in configure_optimizers. {_IF_MEANT}",
    "stale": "Replace layers before configure_optimizers runs, in __init__ or configure_model.",
    "zero_lr": f"Set a positive learning rate, and check the scheduler's factor. {_IF_MEANT}",
    "no_step": "Call optimizer.step() after backward, in training_step or optimizer_step.",
    "rounding": (
        "Raise the learning rate, keep the weights in float32 (precision='bf16-mixed', not "
        "'bf16-true'), and call zero_grad before backward, not after."
    ),
}

DDP_NOTE = (
    "it ends the run when a trainable parameter gets no gradient. Freeze these parameters, or use "
    "strategy='ddp_find_unused_parameters_true'."
)

_CASTS = frozenset({"long", "int", "short", "char", "byte", "bool", "to", "type", "type_as"})
_CUTS = {
    "detach": ("`detach`", "detach"),
    "detach_": ("`detach_`", "detach"),
    "data": ("`.data`", "detach"),
    "tensor": ("`torch.tensor(...)`", "copy"),
    "as_tensor": ("`torch.as_tensor(...)`", "copy"),
    "new_tensor": ("`new_tensor`", "copy"),
    "no_grad": ("a `no_grad` block", "no_grad"),
    "grad": ("`torch.autograd.grad`", "create_graph"),
    "Function": ("a reentrant checkpoint or a Function with no input that needs grad", "function"),
}


def describe(
    suspicions: Mapping[str, Suspicion], evidence: Mapping[str, Evidence], untraceable: str | None
) -> list[Finding]:
    """Return one finding for each cause."""
    of_kind: defaultdict[str, dict[str, Evidence]] = defaultdict(dict)
    for name, suspicion in suspicions.items():
        of_kind[suspicion.kind][name] = evidence[name]
    findings = []
    if missing := of_kind["no_gradient"]:
        causes = {name: e.cause for name, e in missing.items()}
        findings += no_gradient(causes, evidence, _span(missing), untraceable)
    findings += _zero_gradient(of_kind["zero_gradient"], untraceable)
    findings += _unregistered(of_kind["unregistered_layer"])
    findings += _optimizer_mismatch(of_kind["not_in_optimizer"], of_kind["not_in_model"])
    stalled: defaultdict[str, dict[str, Evidence]] = defaultdict(dict)
    for name, e in of_kind["not_updating"].items():
        stalled[suspicions[name].reason][name] = e
    return findings + [_not_updating(reason, group) for reason, group in stalled.items()]


def no_gradient(
    causes: Mapping[str, Cause | None], every_name: Collection[str], span: str, why: str | None
) -> list[Finding]:
    """Describe missing gradients. ``why`` says why a cause may be unknown."""
    groups: defaultdict[object, list[str]] = defaultdict(list)
    for name, cause in causes.items():
        unused = cause in (Cause("unused"), Cause("branch"))
        groups[_idle_ancestor(name, causes, every_name) if unused else _key(cause)].append(name)
    findings = []
    for key, names in groups.items():
        cause = causes[names[0]]
        site = cause.site if cause else None
        if cause is None:
            evidence, fix = _no_line(why), "unknown"
        elif cause.how == "dropped":
            evidence, fix = "the loss depends on them, yet backward left no gradient", "dropped"
        elif cause.how == "no_backward":
            evidence, fix = "backward was never called", "no_backward"
        elif site is None:
            fix, site = "unused", Site("", str(key) if key not in causes else owner(names[0]))
            evidence = (
                f"no operation used `{key}`" if key in causes else f"`{key}` was never called"
            )
        elif cause.how in ("discarded", "branch"):
            evidence, fix = f"the result never reaches the loss. It ends {place(site)}", "discarded"
        else:
            what, fix = cut_wording(site.operation)
            evidence = f"the graph is cut by {what} {place(site)}"
        findings.append(_finding("no_gradient", names, span, evidence, FIXES[fix], site))
    return findings


def unused_under_ddp(readings: Mapping[str, Reading], why: str | None) -> list[Finding]:
    """Describe every missing gradient at once: DDP allows none, whatever the reason."""
    causes = {name: r.cause for name, r in readings.items() if r.peak is None}
    return [
        replace(finding, message=f"{finding.message}\n  DDP: {DDP_NOTE}")
        for finding in no_gradient(causes, readings, "", why)
    ]


def non_finite(
    names: list[str], cause: Cause | None, step: int, last_finite: int | None, why: str | None
) -> Finding:
    """Describe NaN or inf in the gradients of ``step``."""
    site, fix = cause.site if cause else None, "non_finite"
    if cause is None or site is None:
        evidence = _no_line(why or "this step was not traced")
    elif cause.source is not None:
        fix = "bad_weights" if cause.came_from("parameter") else "bad_input"
        evidence = f"{cause.source} already holds NaN or inf at `{site.operation}` {place(site)}"
    else:
        evidence = f"it first appears in the {cause.how} pass of `{site.operation}` {place(site)}"
    advice = FIXES[fix]
    if why is None and (cause is None or fix == "bad_weights"):
        known = "" if last_finite is None else f"Gradients were finite at step {last_finite}. "
        advice += f" {known}StepGuard catches it on the step where it arises."
    return _finding("non_finite_gradient", names, f"at step {step}", evidence, advice, site)


def _zero_gradient(zero: Mapping[str, Evidence], why: str | None) -> list[Finding]:
    zeroed = [
        e.cause
        for e in zero.values()
        if e.cause and e.cause.how in ("zeroed", "weighted_zero", "masked")
    ]
    groups: defaultdict[object, dict[str, Evidence]] = defaultdict(dict)
    causes: dict[object, Cause | None] = {}
    for name, e in zero.items():
        cause = zeroed[0] if zeroed and e.cause not in zeroed else e.cause
        groups[_key(cause)][name] = e
        causes.setdefault(_key(cause), cause)
    findings = []
    for key, group in groups.items():
        cause = causes[key]
        site, fix = cause.site if cause else None, "dead"
        if cause is None or site is None:
            evidence = _no_line(why)
        elif cause.how == "zero_input":
            evidence = f"`{site.operation}` gets only zeros as input {place(site)}"
            fix = "one_step" if site.operation.startswith(("lstm", "gru", "rnn")) else "zeros"
        else:
            evidence = f"the gradient turns to zero at `{site.operation}` {place(site)}"
            name = site.operation.rstrip("_")
            fix = (
                "flat"
                if name in FLAT_OPERATIONS
                else "factor"
                if name in ("mul", "rmul")
                else "dead"
            )
        findings.append(_finding("zero_gradient", group, _span(group), evidence, FIXES[fix], site))
    return findings


def _unregistered(hidden: Mapping[str, Evidence]) -> list[Finding]:
    findings = []
    for attribute in dict.fromkeys(e.reading.hidden_in or "" for e in hidden.values()):
        names = [name for name, e in hidden.items() if e.reading.hidden_in == attribute]
        evidence = (
            f"`{attribute}` is a plain Python container, so `parameters()`, checkpoints and "
            "`.to(device)` all miss what it holds"
        )
        site = Site("", owner(attribute))
        findings.append(_finding("unregistered_layer", names, "", evidence, FIXES["plain"], site))
    return findings


def _optimizer_mismatch(
    left_out: Mapping[str, Evidence], stale: Mapping[str, Evidence]
) -> list[Finding]:
    """A layer replaced after the optimizer was made shows as both, and is one finding."""
    shapes = ", ".join(str(e.reading.shape) for e in list(stale.values())[:6])
    held = f"an optimizer holds tensors that are no longer in the model (shapes {shapes})"
    if not left_out:
        return [_finding("not_in_model", stale, "", held, FIXES["stale"])] if stale else []
    evidence = "they get gradients, but no optimizer holds them and they do not change"
    evidence += f"; {held}" if stale else ""
    fix = FIXES["stale" if stale else "left_out"]
    return [_finding("not_in_optimizer", left_out, "", evidence, fix)]


def _not_updating(reason: str, stalled: Mapping[str, Evidence]) -> Finding:
    e = max(stalled.values(), key=lambda e: e.peak or 0)
    lr = e.reading.group.lr if e.reading.group else None
    evidence = {
        "zero_lr": "their learning rate is 0",
        "no_step": "their optimizer's `step` was never called",
        "rounding": (
            f"the optimizer steps, with learning rate {lr or 0:.3g} and gradients up to "
            f"{e.peak:.3g}, but the update is lost to rounding in {e.reading.dtype}, or the "
            "gradients are cleared before the step"
        ),
    }[reason]
    return _finding("not_updating", stalled, _span(stalled), evidence, FIXES[reason])


def _finding(
    kind: Kind, names: Collection[str], span: str, evidence: str, fix: str, site: Site | None = None
) -> Finding:
    count = f"{len(names)} parameter{'' if len(names) == 1 else 's'}"
    lines = [
        f"{HEADLINES[kind].format(count)} {span}".rstrip() + ".",
        f"  Parameters: {listing(names)}",
        f"  Evidence: {evidence}.",
    ]
    message = "\n".join([*lines, *quoted_line(site), f"  Fix: {fix}"])
    if site is None:
        return Finding(kind, list(names), message)
    operation = site.operation or None
    return Finding(kind, list(names), message, site.module, site.file, site.line, operation)


def _key(cause: Cause | None) -> object:
    """One line is one cause, in however many layers it runs."""
    if cause is None or cause.site is None:
        return cause
    return cause.site.operation, cause.site.file, cause.site.line


def _idle_ancestor(
    name: str, causes: Mapping[str, Cause | None], every_name: Collection[str]
) -> str:
    """Return the largest module around a parameter in which nothing was used, or the parameter."""
    while parent := owner(name):
        inside = (other for other in every_name if other.startswith(f"{parent}."))
        if any(causes.get(other) not in (Cause("unused"), Cause("branch")) for other in inside):
            break
        name = parent
    return name


def _span(group: Mapping[str, Evidence]) -> str:
    steps = max(e.steps for e in group.values())
    return f"on {steps} steps in a row" if steps > 1 else ""


def _no_line(why: str | None) -> str:
    return f"the line cannot be given, because {why or 'the step could not be traced'}"


def cut_wording(operation: str) -> tuple[str, str]:
    """Return what to call an operation that cuts the graph, and the key of its fix."""
    if operation in _CUTS:
        return _CUTS[operation]
    if operation in LEAVES_TORCH:
        return f"`{operation if '(' in operation else f'.{operation}()'}`", "python"
    if operation in _CASTS:
        return f"a cast to an integer (`{operation}`)", "integer"
    return f"`{operation}`, whose result has no gradient,", "integer"


def listing(names: Iterable[str], most: int = 8) -> str:
    """List parameters by module.

    Example:
        >>> listing(["net.0.weight", "net.0.bias", "scale"])
        'net.0 (weight, bias), scale'
    """
    by_module: defaultdict[str, list[str]] = defaultdict(list)
    for name in names:
        module, _, own = name.rpartition(".")
        by_module[module].append(own)
    parts = [f"{m} ({', '.join(own)})" if m else ", ".join(own) for m, own in by_module.items()]
    more = f" and {len(parts) - most} more modules" if len(parts) > most else ""
    return ", ".join(parts[:most]) + more
