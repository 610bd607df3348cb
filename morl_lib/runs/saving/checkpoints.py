"""What a run needs to resume, in its folder `resume`. `docs/runs.md` gives the format.

Each save adds the new outputs to a chain of parts, so its cost does not grow with the history.
"""

import io
import json
import warnings
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import Tensor

from morl_lib.runs.job import State
from morl_lib.runs.saving.storage import write_bytes

Row = dict[str, Any]  # one row of the history
KEPT_STATES = 2  # the newest, and one to fall back on


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run / "resume"
        self.number = 0  # of the last save
        self.places: list[tuple[str, slice]] = []  # each saved batch's part, and its rows there
        self.kept: list[Path] = []
        self.opened: tuple[str, pd.DataFrame] | None = None  # the part that was last read

    def states(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*.safetensors"))

    def save(self, state: State, batches: list[pd.DataFrame], rows: list[Row]) -> None:
        """Save the state, with the batches since the last save and their rows of the history.

        The state is written last: until it is there, nothing points to the new part.
        """
        self.number += 1
        part = self.places[-1][0] if self.places else None
        sizes = list(map(len, batches))
        if batches:
            table = pd.concat(batches, ignore_index=True)
            table.attrs = {"previous": part, "history": list(zip(sizes, rows, strict=True))}
            part = self.write(table.to_parquet(compression="zstd"), "parquet").name
        newest = self.write(pack(state | {"part": part}), "safetensors")
        self.places += places_in(str(part), sizes)
        if not batches and self.kept:  # the state to fall back on must not need the same last part
            self.kept.pop().unlink(missing_ok=True)
        self.kept = [path for path in self.kept if path != newest] + [newest]
        while len(self.kept) > KEPT_STATES:
            self.kept.pop(0).unlink(missing_ok=True)

    def load(self) -> tuple[State, list[Row]] | None:
        """The newest intact checkpoint and its history, or None if none was ever saved."""
        faults = []
        for path in reversed(self.states()):
            try:
                state = unpack(self.read(path.name))
                rows = self.check_parts(state["part"])
            except ValueError as fault:
                faults.append(str(fault))
                continue
            if faults:
                warnings.warn(f"{faults[0]} Resuming from the previous checkpoint.", stacklevel=2)
            self.number = number_of(path)
            self.drop_later()
            return state, rows
        if faults:
            raise ValueError(
                f"{faults[0]} No earlier checkpoint is intact. Restore the file, or start the run "
                f"again by deleting {self.folder.parent}."
            )
        return None

    def drop_later(self) -> None:
        """Remove what a save left when it was cut short or damaged."""
        for path in self.folder.glob("[0-9]*-*"):
            if number_of(path) > self.number:
                path.unlink()
        self.kept = self.states()

    def check_parts(self, part: str | None) -> list[Row]:
        """Follow the chain back from its last part, and return the history."""
        history: list[Row] = []
        self.places = []
        while part:
            attrs = pd.read_parquet(io.BytesIO(self.read(part)), columns=["step"]).attrs
            history[:0] = [row for _, row in attrs["history"]]
            self.places[:0] = places_in(part, [size for size, _ in attrs["history"]])
            part = attrs["previous"]
        return history

    def batch(self, number: int) -> pd.DataFrame:
        part, rows = self.places[number]
        if not self.opened or self.opened[0] != part:
            table = pd.read_parquet(io.BytesIO(self.read(part)))
            table.attrs.clear()
            self.opened = part, table
        return self.opened[1][rows].reset_index(drop=True)

    def write(self, data: bytes, suffix: str) -> Path:
        """A file's name ends with the checksum of its contents."""
        path = self.folder / f"{self.number:09}-{zlib.crc32(data):08x}.{suffix}"
        write_bytes(path, data)
        return path

    def read(self, name: str) -> bytes:
        path = self.folder / name
        if not path.is_file():
            raise ValueError(f"The checkpoint file {path} is missing.")
        data = path.read_bytes()
        if not path.stem.endswith(f"-{zlib.crc32(data):08x}"):
            raise ValueError(f"The checkpoint file {path} is damaged.")
        return data


def number_of(path: Path) -> int:
    return int(path.name.partition("-")[0])


def places_in(part: str, sizes: list[int]) -> list[tuple[str, slice]]:
    ends = np.cumsum(sizes).tolist()
    return [(part, slice(end - size, end)) for size, end in zip(sizes, ends, strict=True)]


def pack(state: State) -> bytes:
    """Nested values as safetensors. The tensor `json` holds all but the other tensors."""
    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor) -> dict[str, str]:
        key = str(len(tensors))
        tensors[key] = tensor.detach().cpu().contiguous()
        return {"tensor": key}

    text = json.dumps(state, default=set_aside).encode()
    tensors["json"] = torch.tensor(np.frombuffer(text, np.uint8))
    return safetensors.torch.save(tensors)


def unpack(data: bytes) -> State:
    tensors = safetensors.torch.load(data)

    def put_back(value: dict[str, Any]) -> Any:
        return tensors[value["tensor"]].clone() if value.keys() == {"tensor"} else value

    return dict(json.loads(tensors["json"].numpy().tobytes(), object_hook=put_back))
