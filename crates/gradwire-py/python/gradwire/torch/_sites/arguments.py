"""DiLoCo's arguments, checked and with their defaults filled in."""

import math
from typing import NamedTuple

from ..._arrays import whole_number
from ..._gradwire import codec_name
from ..._rendezvous.roll import MOST_SITES

USUAL_FRAGMENTS, USUAL_TIMEOUT = 6, 60
USUAL_RATE, USUAL_MOMENTUM, PLAIN_MOMENTUM = 0.8, 0.7, 0.8
WARM_UP_STEPS, FEWEST_WARM_UP_PERIODS, MOST_WARM_UP_PERIODS = 800, 20, 40


class Arguments(NamedTuple):
    """All sites must agree on these."""

    every: int
    codec: str
    fragments: int
    delay: int
    outer_lr: float
    outer_momentum: float | None
    is_plain: bool
    """Who names a setting of the outer step has tuned it for the papers' step, and gets that."""
    adapt_optimizer: bool

    def momentum_after(self, outer_steps: int) -> float:
        """The first changes of a run are far larger than later ones, and soon out of date. So
        the usual momentum rises from zero, and does not carry them on."""
        if self.outer_momentum is not None:
            return self.outer_momentum
        final, periods = PLAIN_MOMENTUM, FEWEST_WARM_UP_PERIODS
        if not self.is_plain:
            final = USUAL_MOMENTUM
            periods = min(max(WARM_UP_STEPS // self.every, periods), MOST_WARM_UP_PERIODS)
        return final * min((outer_steps // self.fragments + 1) / periods, 1)

    def shortfall_after(self, outer_steps: int) -> float:
        """How many times further the usual momentum will carry a change than it does by then."""
        return (1 - self.momentum_after(outer_steps)) / (1 - USUAL_MOMENTUM)


def check_membership(rendezvous: object, group: object, timeout: object, least: object) -> None:
    if rendezvous is None:
        if timeout is not None or least is not None:
            raise ValueError("timeout and min_sites need a rendezvous; a process group has its own")
    elif group is not None:
        raise ValueError("pass either a rendezvous or a process_group, not both")
    elif not isinstance(timeout, int | float | None):
        raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
    elif timeout is not None and not 1 <= timeout <= 86_400:
        raise ValueError(f"timeout must be from 1 to 86400 seconds, not {timeout}")
    elif least is not None and not 1 <= whole_number(least, "min_sites") <= MOST_SITES:
        raise ValueError(f"min_sites must be from 1 to {MOST_SITES}, not {least}")


def checked(
    every: int,
    codec: str,
    fragments: int | None,
    delay: int | None,
    rate: float | None,
    momentum: float | None,
    adapts: bool,
) -> Arguments:
    if (every := whole_number(every, "every")) < 1:
        raise ValueError("every must be at least 1")
    if (codec := codec_name(codec)).startswith("cntk"):
        raise ValueError(f"DiLoCo has no error feedback, which {codec} needs; use a rot codec")
    count = min(USUAL_FRAGMENTS, every) if fragments is None else fragments
    if not 1 <= (count := whole_number(count, "fragments")) <= every:
        raise ValueError(f"fragments must be from 1 to every ({every}), not {count}")
    if (delay := whole_number(every // 4 if delay is None else delay, "delay")) >= every:
        raise ValueError(f"delay must be less than every ({every}), not {delay}")
    if not isinstance(adapts, bool):
        raise TypeError(f"adapt_optimizer must be True or False, not {adapts!r}")
    is_plain, rate = rate is not None or momentum is not None, USUAL_RATE if rate is None else rate
    for name, value in ("outer_lr", rate), ("outer_momentum", 0 if momentum is None else momentum):
        if not isinstance(value, int | float):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 < rate < math.inf:
        raise ValueError(f"outer_lr must be positive and finite, not {rate}")
    if momentum is not None and not 0 <= momentum < 1:
        raise ValueError(f"outer_momentum must be at least 0 and less than 1, not {momentum}")
    momentum = momentum and float(momentum)
    return Arguments(every, codec, count, delay, float(rate), momentum, is_plain, adapts)
