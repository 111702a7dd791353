"""The rule of each column. All tools are judged by the same ones."""

import math

from benchmarks.scoreboard.programs import has_precision_fault

COLLAPSED_SCALE = 1.0
"""Below this, the loss scale shrinks the gradients that it is there to enlarge."""


def gives_signal(run):
    """Whether there was an exception, a report of the tool's, a non-finite loss or a collapse of the loss scale."""
    finite = all(map(math.isfinite, [*run.losses, run.val_loss or 0.0]))
    collapsed = run.scale is not None and run.scale < COLLAPSED_SCALE
    return bool(run.error or run.reports or not finite or collapsed)


def names_culprit(run, program):
    """Whether a report or a traceback points at a culprit, a module within it, or its parent short of the root."""

    def is_near(named, culprit):
        is_parent = named != "" and named == culprit.rpartition(".")[0]
        return named == culprit or named.startswith(f"{culprit}.") or is_parent

    blamed = {*run.reports, *run.traced} - {None}
    return any(is_near(named, culprit) for named in blamed for culprit in program.CULPRIT + program.FIX)


def trains_like(run, fp32):
    """Whether the run finishes with losses within 25% of fp32's, plus 2% of how far fp32's training loss fell."""
    slack = 0.02 * abs(fp32.losses[0] - fp32.final_loss)
    pairs = [(run.final_loss, fp32.final_loss)]
    if fp32.val_loss is not None:
        pairs.append((math.nan if run.val_loss is None else run.val_loss, fp32.val_loss))
    return run.error is None and all(abs(got - wanted) <= 0.25 * abs(wanted) + slack for got, wanted in pairs)


NOTICED, NAMED, LIKE_FP32 = "Faults noticed", "Culprits named", "Train like fp32"
FALSE_ALARMS, OTHERS_NOTICED = "False alarms", "Other faults noticed"
COLUMNS = [NOTICED, NAMED, LIKE_FP32, FALSE_ALARMS, OTHERS_NOTICED]


def judge(program, run, fp32):
    """Return yes or no for each column that this run counts in."""
    signal = gives_signal(run)
    if not has_precision_fault(program):
        return {FALSE_ALARMS if program.KIND == "healthy" else OTHERS_NOTICED: signal}
    like_fp32 = trains_like(run, fp32)
    if like_fp32 and not signal:  # The fault does not occur in this dtype, so there is nothing to notice or name.
        return {LIKE_FP32: True}
    return {NOTICED: signal, NAMED: names_culprit(run, program), LIKE_FP32: like_fp32}
