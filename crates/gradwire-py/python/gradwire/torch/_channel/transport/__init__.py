"""Runs `grad-reduce`'s schedules over a process group. It moves bytes, and knows no collective."""

from .gloo import connect
from .link import Gathering, Job, Link, finished, plain_all_gather
from .route import ON_THE_LINK, MoverOf, Route, named_stage

__all__ = [
    "ON_THE_LINK",
    "Gathering",
    "Job",
    "Link",
    "MoverOf",
    "Route",
    "connect",
    "finished",
    "named_stage",
    "plain_all_gather",
]
