"""Predicts a step from what was measured, and chooses a way to train. It measures nothing."""

from typing import NamedTuple

# The share of a step behind which traffic can hide. DDP sends during the backward pass, which is
# about half of a step, and sharded models send during the forward pass too.
WINDOWS = {"ddp": 0.5, "hsdp": 0.5, "fsdp2": 0.75}
# The share of the traffic that never hides, because the embedding's gradient is ready last.
LAST_SHARE = 0.25
DILOCO_EVERY = 20
# Float32 weights and gradients, and AdamW's two moments.
BYTES_FOR_A_PARAMETER = 16
# A simpler way is kept unless another is this many times as fast. DiLoCo must gain much more,
# because it changes how the model learns.
WORTH_A_CHANGE, WORTH_DILOCO = 1.1, 2.0


class Link(NamedTuple):
    gbit_per_s: float
    latency_seconds: float


class Cost(NamedTuple):
    """One exchange, with its coding."""

    seconds_for_a_parameter: float
    overlap: float
    """The share of those seconds that can hide behind computing, from 0 to 1."""


class Survey(NamedTuple):
    """All that was measured."""

    device: str
    backend: str
    ranks_on_hosts: list[int]
    memory_of_a_rank: int
    inside_host: Link | None
    between_hosts: Link | None
    costs: dict[str, Cost]
    """By the way's name, which starts with its layout. Each layout's simplest way is first."""
    site: Cost | None
    """Exact DDP inside each host, which DiLoCo still does in every step."""


def layout(way: str) -> str:
    return way.partition("-")[0]


def communication_seconds(survey: Survey, way: str, parameters: float) -> float:
    """What a step's traffic takes when nothing else runs."""
    seconds = survey.costs[way].seconds_for_a_parameter * parameters
    if way != "diloco":
        return seconds
    inside = survey.site.seconds_for_a_parameter * parameters if survey.site else 0
    return inside + seconds / DILOCO_EVERY


def step_seconds(survey: Survey, way: str, parameters: float, computing: float) -> float:
    """Predicts a whole step, which would take `computing` seconds with no communication."""

    def step_with(cost: Cost, window: float) -> float:
        seconds = cost.seconds_for_a_parameter * parameters
        hidden = cost.overlap * min(window * computing, (1 - LAST_SHARE) * seconds)
        return computing + seconds - hidden

    cost = survey.costs[way]
    if way != "diloco":
        return step_with(cost, WINDOWS[layout(way)])
    inner = step_with(survey.site, WINDOWS["ddp"]) if survey.site else computing
    outer = cost.seconds_for_a_parameter * parameters / DILOCO_EVERY
    return inner + outer - cost.overlap * min(inner, outer)


def fits(survey: Survey, way: str, parameters: float) -> bool:
    """Whether the weights, gradients and optimizer fit. Activations need more."""
    shards = {"hsdp": min(survey.ranks_on_hosts), "fsdp2": sum(survey.ranks_on_hosts)}
    needed = BYTES_FOR_A_PARAMETER * parameters / shards.get(layout(way), 1)
    return needed < survey.memory_of_a_rank


def least_sharded_layout(survey: Survey, parameters: float) -> str:
    """The first of DDP, HSDP and FSDP2 that fits, or FSDP2 if none does."""
    layouts = (each for each in WINDOWS if each in survey.costs and fits(survey, each, parameters))
    return next(layouts, "fsdp2")


def choose(survey: Survey, chosen_layout: str, parameters: float, computing: float) -> str:
    """Returns the layout's simplest way that is nearly as fast as its fastest, or DiLoCo."""
    steps = {way: step_seconds(survey, way, parameters, computing) for way in survey.costs}
    ways = [way for way in steps if layout(way) == chosen_layout]
    fastest = min(steps[way] for way in ways)
    if chosen_layout == "ddp" and "diloco" in steps and WORTH_DILOCO * steps["diloco"] < fastest:
        return "diloco"
    return next(way for way in ways if steps[way] <= WORTH_A_CHANGE * fastest)


def longest_step_that_gains(survey: Survey, chosen_layout: str, parameters: float) -> float | None:
    """The step time under which `choose` takes gradwire's compression, if it ever does."""
    plain = communication_seconds(survey, chosen_layout, parameters)
    for computing in (10 * plain * 0.98**power for power in range(350)):
        if choose(survey, chosen_layout, parameters, computing).endswith(("gradwire", "diloco")):
            return computing
    return None
