"""Makes one result of a peer's rounds. A machine's speed drifts, and rounds spread that evenly."""

from collections.abc import Sequence
from statistics import median

from plan import Json


def _merge_job(rounds: Sequence[Json]) -> Json:
    measured = [job for job in rounds if "figures" in job]
    if not measured:
        return rounds[0]
    figures = [job["figures"] for job in measured]
    if measured[0]["kind"] == "trace":
        chosen = {
            **figures[0],
            "runs": [run for each in figures for run in each["runs"]],
            "p99_ns": median(each["p99_ns"] for each in figures),
        }
    elif "ns_per_pair" in figures[0]:
        chosen = sorted(figures, key=lambda each: each["ns_per_pair"])[(len(figures) - 1) // 2]
    else:
        chosen = figures[0]
    errors = [{"error": job["error"]} for job in rounds if "error" in job]
    return {**measured[0], "figures": chosen, **(errors[0] if errors else {})}


def is_repeated(job: Json) -> bool:
    """The other jobs measure no time, or already take turns with their peer or have many passes."""
    return job["kind"] in ("churn", "trace", "staging")


def merge(rounds: Sequence[Json]) -> Json:
    """Keeps a job's median round; of a trace, the fresh allocators of all rounds."""
    by_job: dict[tuple[str, str], list[Json]] = {}
    for job in (job for each in rounds for job in each["jobs"]):
        by_job.setdefault((job["kind"], job["name"]), []).append(job)
    machine = next((each["machine"] for each in rounds if each["machine"]), None)
    return {"machine": machine, "jobs": [_merge_job(jobs) for jobs in by_job.values()]}
