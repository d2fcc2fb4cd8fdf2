"""What compression has done in a run, as numbers and as a table."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from .progress import Progress
from .sample import Gauge, Sample
from .transport.route import ON_THE_LINK

WORST_SHOWN = 5


class Report(dict[str, float]):
    """Numbers by name, for TensorBoard or W&B. Printed, it is a short table.

    What has not been sampled yet is NaN.
    """

    settings: dict[str, str]
    """How each tensor travels, such as `rot5 with error feedback`."""
    worst: str
    """The row or column that has the `worst_error`, such as `column 7 of head.weight`."""
    _notes: list[tuple[str, str]]

    def __str__(self) -> str:
        rows = [
            ("step", f"{self['step']:,}"),
            ("sent between hosts", f"{self['bytes_between_hosts'] / 1e6:,.1f} MB"),
            ("sent inside the host", f"{self['bytes_inside_host'] / 1e6:,.1f} MB"),
            ("ratio on the link", f"{self['ratio']:.1f} times fewer bytes"),
            ("coding", f"{self['coding_seconds'] * 1e3:,.1f} ms a step"),
            ("on the link", f"{self['link_seconds'] * 1e3:,.1f} ms a step"),
            *((key, f"{value:.2g}") for key, value in self.items() if "error" in key),
            *[("worst row or column", self.worst)] * bool(self.worst),
            *self._notes,
        ]
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:{width}}  {value}" for name, value in rows)


def report(progress: Progress, gauges: Sequence[Gauge], notes: Mapping[str, str]) -> Report:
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
    result.worst = worst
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
    ] + [*notes.items()]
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
        stages = [stage for s in samples if s.device == device for stage in s.seconds(first)]
        for on_link in False, True:
            totals[on_link] += _covered(s[1:] for s in stages if (s[0] in ON_THE_LINK) == on_link)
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
