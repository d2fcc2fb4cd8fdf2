"""What compression has done in a run, as numbers and as a table."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from .crossings import Tally
from .progress import Progress
from .sample import Gauge, Sample
from .transport.link import ON_THE_LINK

WORST_SHOWN = 5
WIDEST_COLUMN = 30
ROWS = [
    ("step", "step", 1, "{:,}"),
    ("members", "sites", 1, "{:,}"),
    ("bytes_between_sites", "sent to other sites", 1e-6, "{:,.1f} MB"),
    ("bytes_between_hosts", "sent between hosts", 1e-6, "{:,.1f} MB"),
    ("other_bytes_between_hosts", "and not compressed", 1e-6, "{:,.1f} MB"),
    ("bytes_inside_host", "sent inside the host", 1e-6, "{:,.1f} MB"),
    ("ratio", "ratio on the link", 1, "{:.1f} times fewer bytes"),
    ("coding_seconds", "coding", 1e3, "{:,.1f} ms a step"),
    ("link_seconds", "on the link", 1e3, "{:,.1f} ms a step"),
    ("waiting_seconds", "waiting for sites", 1, "{:,.1f} s"),
    ("disagreement", "disagreement", 1, "{:.2f}"),
    ("skipped", "skipped outer steps", 1, "{:,}"),
]


class Report(dict[str, float]):
    """Numbers by name, for TensorBoard or W&B. Printed, it is a short table.

    What has not been sampled yet is NaN.
    """

    settings: dict[str, str]
    """How each tensor travels, such as `rot5 with error feedback`."""
    worst: str
    """The row or column that has the `worst_error`, such as `column 7 of head.weight`."""
    _notes: list[tuple[str, str]]
    _leftovers: Callable[[], list[tuple[str, str]]]

    def __str__(self) -> str:
        known = {key: value for key, value in self.items() if not math.isnan(value)}
        rows = [
            *(
                (name, form.format(known[key] * unit))
                for key, name, unit, form in ROWS
                if key in known
            ),
            *((key, f"{value:.2g}") for key, value in known.items() if "error" in key),
            *[("worst row or column", self.worst)] * bool(self.worst),
            *self._notes,
            # This takes milliseconds, which a loop that only logs the numbers is spared.
            *self._leftovers(),
        ]
        width = max(len(name) for name, _ in rows if len(name) <= WIDEST_COLUMN)
        return "\n".join(f"{name:{width}}  {value}" for name, value in rows)


def report_of(numbers: Mapping[str, float], settings: dict[str, str]) -> Report:
    """A report without samples, whose table ends with its settings."""
    result = Report(numbers)
    result.settings, result.worst = settings, ""
    result._notes, result._leftovers = list(settings.items()), list
    return result


def report(
    progress: Progress,
    gauges: Sequence[Gauge],
    optimizers: Sequence[str],
    notes: Mapping[str, str],
    tally: Tally,
    leftovers: Callable[[], list[tuple[str, str]]],
) -> Report:
    """`leftovers` names what crosses uncompressed."""
    gradients = [each for gauge in gauges if not gauge.holds_weights for each in gauge.latest()]
    weights = [each for gauge in gauges if gauge.holds_weights for each in gauge.latest()]
    samples = gradients + weights
    coding, link = _seconds(samples)
    error, errors = _errors(gradients)
    worst_error, worst = max((each.lines.worst() for each in gradients), default=(math.nan, ""))
    result = Report(
        step=progress.step,
        bytes_between_hosts=progress.bytes_between_hosts,
        bytes_inside_host=progress.bytes_sent - progress.bytes_between_hosts,
        ratio=_ratio(*(sum(each.link_bytes[side] for each in samples) for side in (0, 1))),
        coding_seconds=coding,
        link_seconds=link,
        error=error,
        worst_error=worst_error,
    )
    if tally.is_seen:
        result.update(ratio=tally.ratio, other_bytes_between_hosts=round(tally.uncompressed))
    result.worst, result._leftovers = worst, leftovers
    for name in sorted(errors, key=errors.__getitem__, reverse=True)[:WORST_SHOWN]:
        result[f"error/{name}"] = errors[name]
    if weights:
        result["weight_error"] = _errors(weights)[0] if any(w.owners for w in weights) else 0.0

    # The settings are known as soon as a job has started, so they need no finished sample.
    started = (gauge.sampled[-1][0] for gauge in gauges if not gauge.holds_weights)
    tensors = [tensor for sample in started for tensor in sample.tensors]
    result.settings = {tensor.name: tensor.setting for tensor in tensors}
    values: Counter[str] = Counter()
    for tensor in tensors:
        values[tensor.setting] += tensor.length
    result._notes = [
        (setting, f"{count / max(values.total(), 1):.1%} of the values")
        for setting, count in values.most_common()
    ]
    result._notes += [("chosen", "for " + ", ".join(optimizers))] * bool(optimizers)
    result._notes += notes.items()
    return result


def _errors(samples: Sequence[Sample]) -> tuple[float, dict[str, float]]:
    """The squared error over the squared norm: of all, and of each tensor that has an error."""
    norms: dict[str, float] = defaultdict(float)
    errors: dict[str, float] = defaultdict(float)
    for sample in samples:
        for tensor, norm, error in sample.squares():
            norms[tensor.name] += norm
            errors[tensor.name] += error
    each = {name: error / norms[name] for name, error in errors.items() if error and norms[name]}
    return _ratio(sum(errors.values()), sum(norms.values())), each


def _seconds(samples: Sequence[Sample]) -> tuple[float, float]:
    """The time in which any job codes, and that in which any job sends or waits for messages."""
    totals = [0.0, 0.0] if samples else [math.nan, math.nan]
    for device, first in {sample.device: sample for sample in samples}.items():
        sections = [section for s in samples if s.device == device for section in s.seconds(first)]
        for on_link in False, True:
            totals[on_link] += _covered(s[1:] for s in sections if (s[0] in ON_THE_LINK) == on_link)
    return totals[0], totals[1]


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """Jobs on gloo run side by side, and a moment that several share counts once."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _ratio(above: float, below: float) -> float:
    return above / below if below else math.nan
