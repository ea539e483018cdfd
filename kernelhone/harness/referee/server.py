"""A referee's life: open the task, then answer each of main's requests on a thread of its own."""

import os
import platform
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path

import torch

from kernelhone.errors import KernelhoneError, UsageError
from kernelhone.harness import gpus, requests, roofline
from kernelhone.harness.confine import probe
from kernelhone.harness.devices import VISIBLE, Cpu, Cuda
from kernelhone.harness.processes.channel import Channel, Closed
from kernelhone.harness.profile import collect
from kernelhone.harness.referee import tools
from kernelhone.harness.referee.breakdown import time_by_operation
from kernelhone.harness.referee.judging import Judging
from kernelhone.harness.referee.setting import Setting
from kernelhone.harness.referee.tuner import tune
from kernelhone.harness.requests import Opened, Problem
from kernelhone.records.task import Machine, TaskInfo
from kernelhone.tasks.audit import NOISE, audit
from kernelhone.tasks.footprint import MOST
from kernelhone.tasks.graph import trace
from kernelhone.tasks.reference import TORCH_STATE

_PACKAGES = (
    *("kernelhone", "torch", "triton"),
    *("cupy-cuda13x", "nvidia-cuda-nvrtc", "cupy-cuda12x", "nvidia-cuda-nvrtc-cu12"),
)


class Referee:
    def __init__(self, request: requests.Open, control: socket.socket, root: Path) -> None:
        confinement = probe()  # it forks, so it comes before CUDA and threads
        os.chdir(request.folder)
        sys.argv = [request.path]  # a task that parses arguments gets its defaults
        os.environ.update(request.environment)
        count = _take_gpu(request.turn)
        if torch.cuda.is_available():
            gpu = Cuda()
            self.setting = Setting(request, gpu, gpu.facts(), control, root)
        else:
            self.setting = Setting(request, Cpu(), gpus.named(request.options.gpu or "H100"), control, root)
        self.judging = Judging(self.setting)
        machine = Machine(
            device=self.setting.device.name,
            target=self.setting.target,
            versions=_versions(),
            confinement=[] if request.options.unconfined else confinement.in_force,
        )
        self.opened = Opened(self._info(), machine, confinement.problem, count)

    def answer(self, request: requests.Request) -> object:
        setting = self.setting
        match request:
            case requests.Trace():
                with TORCH_STATE:
                    plans = (*setting.varied, *setting.plans(setting.device))
                    others = [sizes for sizes in plans if sizes != setting.declared]
                    return trace(setting.task, [setting.declared, *others])
            case requests.Evaluate(source):
                return self.judging.evaluate(source)
            case requests.Confirm(source, evaluation):
                return self.judging.confirm(source, evaluation)
            case requests.Tune(source):
                return tune(self.judging, source)
            case requests.Inspect(source, evaluation):
                with setting.scratch(source) as scratch, setting.device.exclusive():
                    run = tools.runner(setting, source, scratch, [setting.declared], capture=True)
                    return collect(run, evaluation, self.opened.info, self.opened.machine, scratch)

    def _audit(self) -> str | None:
        setting = self.setting
        finding = None
        for sizes in setting.plans(setting.device)[:1]:
            finding = audit(setting.instance(sizes, setting.device), setting.seed())
        # A deep network can be ill conditioned only because its batch was cut.
        if finding == NOISE and (self.judging.timed or setting.footprint(setting.declared).load <= MOST):
            finding = audit(setting.instance(setting.declared, setting.device), setting.seed())
        return finding

    def _info(self) -> TaskInfo:
        setting = self.setting
        task, footprint = setting.task, setting.footprint(setting.declared)
        measured: dict[str, float] = {}
        with setting.device.exclusive():
            unusable = self._audit()
            if self.judging.timed:
                measured = time_by_operation(setting.instance(setting.declared, setting.device))
        return TaskInfo(
            name=task.path.stem,
            path=str(task.path),
            source=task.source,
            imported=setting.sources(),
            version=setting.version(),
            sizes=setting.declared,
            varied=setting.varied,
            inputs=footprint.inputs,
            outputs=footprint.outputs,
            precision=task.precision,
            backward=task.backward,
            floor_ms=roofline.floor_ms(footprint, setting.target),
            roofline=roofline.least_work(footprint, setting.target),
            operations=roofline.by_operation(footprint.operations, setting.target, measured),
            unusable=unusable,
        )


def serve(channel: Channel, control: socket.socket, root: Path) -> None:
    warnings.simplefilter("ignore")  # PyTorch's remarks on reduced sizes would only confuse
    referees: list[Referee] = []

    def opened(request: requests.Open) -> Opened:
        referees.append(Referee(request, control, root))
        return referees[0].opened

    def attend(link: socket.socket) -> None:
        with closing(Channel(link)) as own, suppress(Closed):
            _reply(own, referees[0].answer, own.receive(requests.Request))

    with suppress(Closed):
        _reply(channel, opened, channel.receive(requests.Open))
        while True:
            link = socket.socket(fileno=channel.receive_descriptor())
            threading.Thread(target=attend, args=[link], daemon=True).start()


def _reply(channel: Channel, answer: Callable[..., object], request: object) -> None:
    try:
        with torch.no_grad():
            result = answer(request)
    except KernelhoneError as error:
        channel.send(Problem(str(error), of_task=isinstance(error, UsageError)))
    except torch.OutOfMemoryError:
        message = "The GPU has too little free memory for this task. Lower its sizes with --set."
        channel.send(Problem(message, of_task=False))
    except Exception:
        message = f"The harness failed, which is a bug in kernelhone:\n{traceback.format_exc()}"
        channel.send(Problem(message, of_task=False))
    else:
        channel.send(None)
        channel.send(result)


def _take_gpu(turn: int) -> int:
    """Leave one GPU visible, to this process and its workers, and return how many there were."""
    count = torch.cuda._device_count_nvml()  # unlike the public call, it never falls back on starting CUDA
    if count > 1:
        visible = os.environ.get(VISIBLE, ",".join(map(str, range(count)))).split(",")
        os.environ[VISIBLE] = visible[turn % count]
    return max(count, 0)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "system": f"{platform.system()} {platform.release()}"}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
