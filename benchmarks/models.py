"""Training steps of unedited public models, timed with and without `tt.accelerate`. No weights are downloaded."""

import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
from rich.console import Console
from rich.table import Table

import tritensor as tt
from tritensor._files import write_atomically
from tritensor._optional import require
from tritensor.perf.clocks import time_calls, wall_clock
from tritensor.perf.machines import machine_for
from tritensor.perf.sweeping import Record, describe_failure

_STEPS_A_ROUND = 4


class Model(NamedTuple):
    library: str
    name: str
    batch: int = 128
    side: int = 224  # of an image
    detects: bool = False

    def __str__(self) -> str:
        return f"{self.library} {self.name}"

    def small(self) -> "Model":
        """For a CPU. Swin must keep its size to shift its windows."""
        return self._replace(batch=2, side=self.side if "swin" in self.name else 64)

    def build(self) -> torch.nn.Module:
        options: dict[str, Any] = {"num_classes": 10}
        if self.library == "timm":
            sized = {"img_size": self.side} if "vit" in self.name else {}
            return require("timm").create_model(self.name, **options, **sized)  # type: ignore[no-any-return]
        if self.detects:
            options |= {"weights_backbone": None, "min_size": self.side, "max_size": self.side}
        return require("torchvision").models.get_model(self.name, **options)  # type: ignore[no-any-return]


MODELS = (
    Model("timm", "swin_tiny_patch4_window7_224"),
    Model("timm", "vit_small_patch16_224"),
    Model("timm", "convnext_tiny"),
    Model("torchvision", "swin_t"),
    Model("torchvision", "fcos_resnet50_fpn", batch=8, side=800, detects=True),
)


class Training:
    """A model and one batch, both made from a fixed seed."""

    def __init__(self, model: Model, device: str, autocast: bool = True) -> None:
        torch.manual_seed(0)
        with torch.device(device):
            self.network = model.build()
            self.images = torch.rand(model.batch, 3, model.side, model.side)
            self._labels = torch.arange(model.batch) % 10
            self._box = torch.tensor([[0.1, 0.2, 0.7, 0.9]]) * model.side
        self._detects, self._autocast = model.detects, autocast

    def step(self) -> torch.Tensor:
        """Forward and backward, with the same dropout every time. Gives the loss."""
        torch.manual_seed(0)
        self.network.zero_grad()
        with torch.autocast(self.images.device.type, torch.bfloat16) if self._autocast else nullcontext():
            if self._detects:
                targets = [{"boxes": self._box, "labels": label[None]} for label in self._labels]
                loss = torch.stack([*self.network(list(self.images), targets).values()]).sum()
            else:
                loss = torch.nn.functional.cross_entropy(self.network(self.images), self._labels)
        loss.backward()
        return loss.detach()


def measure(model: Model, device: str, min_bytes: int | None) -> Record:
    training, steps = Training(model, device), _STEPS_A_ROUND if device == "cuda" else 1
    accelerated = partial(tt.accelerate, device=device, min_bytes=min_bytes)

    def clock(context: Callable[[], Any], repeats: int) -> list[float]:
        """Several steps in a row, as in training, where the host runs ahead of the GPU. `item` waits for them."""
        with context():
            (seconds,) = wall_clock(lambda: [training.step() for _ in range(steps)][-1].item(), 1)
        return [seconds / steps]

    expected = training.step()
    with accelerated() as run:
        # Only the loss: a GPU adds up some gradients in an order that changes from run to run.
        same_loss = tt.equal(training.step(), expected, bitwise=True)
    plain, ours = time_calls([nullcontext, accelerated], clock, rounds=2 * steps)
    return {
        "torch_seconds": plain.seconds,
        "seconds": ours.seconds,
        "spread": max(plain.spread, ours.spread),
        "taken": dict(run.taken),
        "error": None if same_loss else "the loss changed",
    }


def table_of(records: list[Record]) -> Table:
    table = Table("model", "batch", "torch, ms", "accelerated, ms", "saved", "spread", "calls taken")
    for record in records:
        figures = [record["error"]]
        if not record["error"]:
            figures = [f"{record[key] * 1e3:.1f}" for key in ("torch_seconds", "seconds")]
            figures += [f"{1 - record['seconds'] / record['torch_seconds']:.1%}", f"{record['spread']:.1%}"]
            figures.append(str(sum(record["taken"].values())))
        table.add_row(record["name"], str(record["batch"]), *figures)
    return table


@click.command(help=__doc__)
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda")
@click.option("--small", is_flag=True, help="Two small images a step, to try this on a CPU.")
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Write the records here.")
def main(device: str, small: bool, json_path: Path | None) -> None:
    facts, records = machine_for(device).facts(), []
    try:
        for model in (each.small() if small else each for each in MODELS if find_spec(each.library)):
            try:
                figures = measure(model, device, 0 if small else None)
            except Exception as error:
                figures = {"error": describe_failure(error)}
            records.append({"name": str(model), "batch": model.batch, **figures})
            if json_path:
                content = {"version": 1, "machine": facts, "models": records}
                write_atomically(json_path, json.dumps(content, indent=1).encode())
    finally:
        Console(width=140, markup=False).print(table_of(records))
    sys.exit(any(record["error"] for record in records))


if __name__ == "__main__":
    main()
