"""Builds a profile from the best source at hand: Nsight Compute, torch.profiler, or the compiler alone."""

from collections import defaultdict
from pathlib import Path

from msgspec.structs import replace

from kernelhone.harness.gpus import LAUNCH_MS
from kernelhone.harness.profile import handover, nsight
from kernelhone.harness.profile.names import function_name
from kernelhone.harness.profile.occupancy import occupancy
from kernelhone.records.evaluation import Evaluation, KernelReport
from kernelhone.records.profile import Bound, KernelProfile, Profile, Run, Source
from kernelhone.records.task import Gpu, Machine, TaskInfo


def collect(run: Run, evaluation: Evaluation, info: TaskInfo, machine: Machine, scratch: Path) -> Profile:
    gpu = machine.target
    if not machine.has_gpu:
        return _estimated(evaluation, info, gpu)
    source, remedy = Source.NCU, None
    try:
        launches = nsight.measure(run, scratch)
    except nsight.NoCounters as problem:
        source, remedy = Source.TORCH, str(problem)
        launches = _traced(run, gpu, scratch)
    if not launches:
        source, remedy = Source.COMPILER, f"{remedy} torch.profiler saw no kernel either."
    compiled = [_compiled(each, gpu) for each in evaluation.kernels]
    kernels = _by_kernel(launches, evaluation.kernels) or compiled
    timed = next((each for each in evaluation.measurements if each.sizes == info.sizes), None)
    ms = timed.ms.median if timed else None
    whole = 0 < len(launches) != nsight.MAX_LAUNCHES
    idle = whole and ms and sum(each.ms or 0 for each in launches) < ms / 2
    return Profile(
        source=source,
        target=machine.device,
        ms=ms,
        roofline_share=timed.roofline_share if timed else None,
        bound=Bound.LAUNCH if idle else (kernels and kernels[0].bound) or _roof(info, len(launches)),
        launches=len(launches) if whole else None,
        kernels=kernels,
        remedy=remedy,
    )


def _estimated(evaluation: Evaluation, info: TaskInfo, gpu: Gpu) -> Profile:
    kernels = [_compiled(report, gpu) for report in evaluation.kernels]
    profile = Profile(source=Source.ESTIMATE, target=gpu.name, kernels=kernels)
    if not (estimate := evaluation.estimate):
        return profile
    times = {
        Bound.LAUNCH: estimate.launches * LAUNCH_MS,
        Bound.MEMORY: 1000 * estimate.bytes_moved / gpu.bandwidth,
        Bound.COMPUTE: info.roofline.compute_ms if info.roofline else 0,
    }
    return replace(
        profile,
        ms=estimate.ms,
        roofline_share=estimate.floor_ms / estimate.ms,
        bound=max(times, key=times.__getitem__),
        launches=estimate.launches,
        bytes_moved=estimate.bytes_moved,
    )


def _roof(info: TaskInfo, launches: int) -> Bound:
    """What limits the task itself. Only counters can tell that a kernel waits on latency instead."""
    if launches * LAUNCH_MS > info.floor_ms:
        return Bound.LAUNCH
    compute_ms = info.roofline.compute_ms if info.roofline else 0
    return Bound.COMPUTE if compute_ms > 0.9 * info.floor_ms else Bound.MEMORY


def _traced(run: Run, gpu: Gpu, scratch: Path) -> list[KernelProfile]:
    run([], {})
    return [
        KernelProfile(
            name=launch.name,
            ms=launch.microseconds / 1e3,
            registers=launch.registers,
            shared_bytes=launch.shared_bytes,
            occupancy=occupancy(gpu, launch.registers, launch.shared_bytes, launch.block),
        )
        for launch in handover.take(scratch).launches
    ]


def _compiled(report: KernelReport, gpu: Gpu) -> KernelProfile:
    return KernelProfile(
        name=function_name(report.name),
        registers=report.registers,
        shared_bytes=report.shared_bytes,
        spill_bytes=report.spill_bytes,
        occupancy=occupancy(gpu, report.registers, report.shared_bytes, None),
    )


def _by_kernel(launches: list[KernelProfile], reports: list[KernelReport]) -> list[KernelProfile]:
    """Slowest first."""
    spills = {(function_name(report.name), report.registers): report.spill_bytes for report in reports}
    groups = defaultdict(list)
    for launch in launches:
        groups[launch.name].append(launch)
    kernels = []
    for group in groups.values():
        longest = max(group, key=_time)
        name, total = function_name(longest.name), sum(map(_time, group))
        spilt = spills.get((name, longest.registers or 0))
        kernels.append(replace(longest, name=name, launches=len(group), ms=total, spill_bytes=spilt))
    return sorted(kernels, key=_time, reverse=True)


def _time(kernel: KernelProfile) -> float:
    return kernel.ms or 0.0
