"""The probe's result, as JSON and as text."""

from typing import Any

from .._gradwire import VERSION
from . import model
from .model import Survey

BILLION = 10**9
COMPRESS = "and start the job with `gradwire run --`"
ADVICE = {
    "ddp": "Use nothing: plain DDP is about as fast as any other way",
    "ddp-bf16": "Use DDP with PyTorch's bf16_compress_hook, and nothing from gradwire",
    "ddp-gradwire": f"Use DDP, {COMPRESS}",
    "hsdp": "Use plain HSDP with a replica on each host, and nothing from gradwire",
    "hsdp-gradwire": f"Use HSDP with a replica on each host, {COMPRESS}",
    "fsdp2": "Use plain FSDP2, and nothing from gradwire",
    "fsdp2-gradwire": f"Use FSDP2, {COMPRESS}",
    "diloco": "Use gradwire.torch.DiLoCo between the hosts, and check your loss",
}


def as_json(survey: Survey, parameters: int | None, step_time: float | None) -> dict[str, Any]:
    def row(way: str) -> dict[str, Any]:
        step = None
        if parameters and step_time:
            step = model.step_seconds(survey, way, parameters, step_time)
        return {
            "name": way,
            "seconds_per_billion_parameters": model.communication_seconds(survey, way, BILLION),
            "overlap": survey.costs[way].overlap,
            "fits": model.fits(survey, way, parameters) if parameters else None,
            "step_seconds": step,
        }

    links = {"between_hosts": survey.between_hosts, "inside_host": survey.inside_host}
    way, text = recommend(survey, parameters, step_time)
    return {
        "version": VERSION,
        "device": {"kind": survey.device, "backend": survey.backend},
        "ranks_on_hosts": survey.ranks_on_hosts,
        "parameters": parameters,
        "step_time_seconds": step_time,
        "links": {name: link._asdict() if link else None for name, link in links.items()},
        "ways": [row(way) for way in survey.costs],
        "recommendation": {"way": way, "text": text},
    }


def recommend(
    survey: Survey, parameters: int | None, step_time: float | None
) -> tuple[str | None, str]:
    """Returns the way's name, unless that depends on an unknown step time, and the advice."""
    layout = model.least_sharded_layout(survey, parameters) if parameters else "ddp"
    way: str | None
    if parameters and step_time:
        way = model.choose(survey, layout, parameters, step_time)
        step, plain = (model.step_seconds(survey, w, parameters, step_time) for w in (way, layout))
        gain = f", {plain / step:.1f} times as fast as plain {layout.upper()}" * (way != layout)
        text = f"{ADVICE[way]}. Expect {duration(step)} a step{gain}."
    elif limit := model.longest_step_that_gains(survey, layout, parameters or BILLION):
        size = "" if parameters else " for each billion parameters"
        way = None
        text = (
            f"Use gradwire if a step without communication takes under {duration(limit)}{size}. "
            "Give --parameters and --step-time for a prediction."
        )
    else:
        # Whether the bf16 hook is worth having still depends on the step time.
        way = layout if model.choose(survey, layout, parameters or BILLION, 0) == layout else None
        text = "Use nothing from gradwire: at no step time does it clearly beat PyTorch's own ways."
    if parameters and not model.fits(survey, layout, parameters):
        text += " Even sharded, the model needs more memory than these ranks have."
    return way, text


def as_text(result: dict[str, Any]) -> str:
    counts, device, parameters = result["ranks_on_hosts"], result["device"], result["parameters"]
    even = len(set(counts)) == 1
    shape = f"{len(counts)} x {counts[0]}" if even else " + ".join(map(str, counts))
    lines = [f"hosts x ranks  {shape}, on {device['kind'].upper()}s with {device['backend']}"]
    lines += [
        f"{name.replace('_', ' '):15}{figure(link['gbit_per_s'])} Gbit/s each way, "
        f"latency {duration(link['latency_seconds'])}"
        for name, link in result["links"].items()
        if link
    ]
    size = f"{parameters or BILLION:,} parameters" + ("" if parameters else ", as an example")
    alone, plain = result["step_time_seconds"], result["ways"][0]["step_seconds"]
    computing = f", {duration(alone)} a step without communication" if alone else ""
    lines += [f"model          {size}{computing}", ""]
    lines.append(f"{'WAY':15}{'TRAFFIC':>9}" + (f"{'STEP':>10}{'SPEED':>8}" if alone else ""))
    for way in result["ways"]:
        seconds = way["seconds_per_billion_parameters"] * (parameters or BILLION) / BILLION
        line = f"{way['name']:15}{duration(seconds):>9}"
        if step := way["step_seconds"]:
            line += f"{duration(step):>10}{plain / step:7.1f}x"
        lines.append(line + "  does not fit in memory" * (way["fits"] is False))
    return "\n".join([*lines, "", result["recommendation"]["text"]])


def figure(number: float) -> str:
    return f"{number:.3g}" if number < 100 else f"{number:.0f}"


def duration(seconds: float) -> str:
    return f"{figure(seconds)} s" if seconds >= 1 else f"{figure(1e3 * seconds)} ms"
