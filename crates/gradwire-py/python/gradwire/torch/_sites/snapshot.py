"""Takes a run's state for saving, and puts a loaded one back."""

from collections import deque

import torch

from .._saved.sites import Saved
from .averaging import numbers_in
from .outer import Reading
from .turns import Parcel, Turns


def snapshot(turns: Turns, rank: int, is_new: bool) -> Saved:
    """Changes nothing. A run that `is_new` starts from whatever weights the model has by now."""
    site, outer, averaging = turns.site, turns.outer, turns.averaging
    outer.wait_for_copies()
    edited, calm, _ = site.weights.peek()
    edited = torch.cat([edited, site.others.peek()[0]]) & (not is_new)
    kept = {*range(site.buffers.stop), *numbers_in(edited | averaging.changed)}
    weights = {index: site.tensor(index) for index in sorted(kept)}
    return Saved(
        turns.step,
        turns.outer_steps,
        turns.skipped,
        turns.unread_skips(),
        rank,
        torch.cat([weights[i].flatten() for i in site.trained]) if is_new else outer.anchor,
        outer.momentum,
        weights,
        unmerged=[(each.part.start, each.due or 0, each.sent) for each in turns.under_way],
        edited=numbers_in(edited),
        frozen=site.frozen,
        wanted=averaging.wanted(),
        calm=(site.weights.calm if is_new else calm).tolist(),
    )


def resume(turns: Turns, saved: Saved) -> None:
    site, outer, averaging = turns.site, turns.outer, turns.averaging
    for arrival in filter(None, [each.arrival for each in turns.under_way]):
        arrival.wait()
    site.reshard()
    outer.wait_for_copies()
    outer.anchor.copy_(saved.anchor)
    outer.momentum.copy_(saved.momentum)
    for index, values in saved.weights.items():
        site.tensor(index).copy_(values)
    site.others.accept()
    site.edited.zero_()[saved.edited] = True
    site.frozen, site.weights.calm = saved.frozen, site.weights.calm.new_tensor(saved.calm)
    averaging.changed[list(saved.weights)] = True
    averaging.want(saved.wanted)
    averaging.choose()
    turns.step, turns.outer_steps, turns.skipped = saved[:3]
    turns.skips = [Reading(torch.tensor(saved.unreported, device="cpu"))]
    # With other fragments, a change that was under way stays in the weights until its turn.
    by_place = {(part.start, sum(band.size for band in part.bands)): part for part in turns.parts}
    turns.under_way = deque(
        Parcel(by_place[start, len(sent)], sent.to(site.device, site.wide), due)
        for start, due, sent in saved.unmerged
        if (start, len(sent)) in by_place
    )
