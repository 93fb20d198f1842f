"""Group parameters by cause, and word each finding: what, which parameters, evidence, fix."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from lightning_ext._diagnosis._findings import Finding, Kind
from lightning_ext._diagnosis._flow._evidence import FLAT_OPERATIONS, Evidence, Suspicion
from lightning_ext._diagnosis._flow._phrases import DDP_NOTE, FIXES, HEADLINES, cut_wording, listing
from lightning_ext._diagnosis._flow._readings import Reading
from lightning_ext._diagnosis._inventory import owner
from lightning_ext._diagnosis._tracing._causes import Cause
from lightning_ext._diagnosis._tracing._sites import Site, place, quoted_line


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
        unused = cause is not None and cause.how == "unused"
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
        elif cause.how == "discarded":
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
        e.cause for e in zero.values() if e.cause and e.cause.how in ("zeroed", "weighted_zero")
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
    count = f"{len(names)} parameter{'s' * (len(names) != 1)}"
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
        if any(causes.get(other) != Cause("unused") for other in inside):
            break
        name = parent
    return name


def _span(group: Mapping[str, Evidence]) -> str:
    steps = max(e.steps for e in group.values())
    return f"on {steps} steps in a row" if steps > 1 else ""


def _no_line(why: str | None) -> str:
    return f"the line cannot be given, because {why or 'the step could not be traced'}"
