"""Tuning: time each setting of each pattern on this GPU, and store the winners."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from statistics import geometric_mean
from typing import Any

from tritensor._arrays.devices import gpu_index, has_gpu
from tritensor._executors.base import Executor, PlanLog
from tritensor._executors.selection import using
from tritensor.kernels.schedule import DEFAULT_SETTING, SETTINGS, Setting
from tritensor.perf.clocks import Call, time_calls
from tritensor.perf.machines import Machine, machine_for
from tritensor.perf.schema import Workload
from tritensor.perf.sweeping import Record, describe_failure
from tritensor.perf.workloads import Source, select

# A setting must beat the default by more than the noise in a timing.
_LEAST_GAIN = 1.01


class NoGpu(RuntimeError):
    pass


def tune(
    workloads: Source | Iterable[Source] | None = None, *, group: str = "", name: str = "", device: Any = None
) -> list[Record]:
    """Tunes the kernels that these workloads use, for this process and later ones. Takes what `sweep` takes.

    Gives one record for each workload. With no GPU it raises a RuntimeError.
    """
    chosen = select(workloads, group=group, name=name)
    return tune_on(gpu_machine(device), chosen)


def gpu_machine(device: Any) -> Machine:
    if not has_gpu() or str(device) == "cpu":
        raise NoGpu("tuning times kernels on a GPU, and there is none; without one, `tritensor explain` shows them")
    return machine_for(device)


def tune_on(machine: Machine, workloads: list[Workload], progress: Callable[[], object] = lambda: None) -> list[Record]:
    from tritensor._triton import gpu, tuning, tuning_file

    path = tuning.tuning_path()
    # Finds a damaged or unwritable file now, not after minutes of timing.
    tuning_file.add(path, {})
    records: list[Record] = []
    speeds: dict[str, list[dict[Setting, float]]] = defaultdict(list)
    winners: dict[str, Setting] = {}
    for workload in workloads:
        record: Record = {"name": workload.name, "pattern": None, "rejected": [], "error": None}
        try:
            with machine.current():
                record["pattern"] = pattern = _pattern_of(workload)
                found = _speeds(workload, machine, record["rejected"]) if pattern else {}
        except Exception as error:
            record["error"], found = describe_failure(error), {}
        if found and pattern:
            speeds[pattern].append(found)
            winners[pattern] = _winner(speeds[pattern])
            # Stored as we go, so that a run that is cut short keeps what it found.
            tuning_file.add(path, {tuning.key_of(pattern, gpu_index(machine.device)): winners[pattern]})
            gpu.forget_launches()
        records.append(record | {"speeds": found})
        progress()

    for record in records:
        found = record.pop("speeds")
        winner = winners[record["pattern"]] if found else None
        record |= (winner._asdict() if winner else dict.fromkeys(Setting._fields)) | {"vs_default": found.get(winner)}
    return records


def _pattern_of(workload: Workload) -> str | None:
    from tritensor._triton.tuning import pattern_of

    # A comparison that stops at once has nothing to tune.
    if workload.op == "unequal":
        return None
    log = PlanLog()
    function, arguments, options = workload.case().dry_call()
    with using(log, log):
        function(*arguments, **options)
    return pattern_of(max(log.plans, key=lambda plan: plan.traffic).parts[0]) if log.plans else None


def _speeds(workload: Workload, machine: Machine, rejected: list[str]) -> dict[Setting, float]:
    """The speed of each setting that gives the right result, over that of the default."""
    from tritensor._triton.gpu import GpuExecutor

    trial = machine.trial(workload.case())
    calls = {}
    for setting in SETTINGS:
        try:
            if _under(GpuExecutor(setting), trial.check):
                calls[setting] = partial(_under, GpuExecutor(setting), trial.ours())
            else:
                rejected.append(f"{setting}: wrong result")
        except Exception as error:
            rejected.append(f"{setting}: {describe_failure(error)}")
    if DEFAULT_SETTING not in calls:
        raise RuntimeError(f"the default setting failed, with {rejected[0]}")
    seconds = {
        setting: timing.seconds
        for setting, timing in zip(calls, time_calls(list(calls.values()), machine.clock), strict=True)
    }
    return {setting: seconds[DEFAULT_SETTING] / taken for setting, taken in seconds.items()}


def _under(executor: Executor, call: Call) -> object:
    with using(executor, executor):
        return call()


def _winner(speeds: list[dict[Setting, float]]) -> Setting:
    """The best on average over a pattern's workloads, among the settings that were right on all of them."""
    gains = {
        setting: geometric_mean(each[setting] for each in speeds)
        for setting in SETTINGS
        if all(setting in each for each in speeds)
    }
    best = max(gains, key=gains.__getitem__)
    return best if gains[best] > _LEAST_GAIN else DEFAULT_SETTING
