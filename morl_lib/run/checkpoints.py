"""What a run needs to go on, in its folder `resume`. `docs/runs.md` gives the format.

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

from morl_lib.base.storage import write_bytes
from morl_lib.learning.job import Record, State

KEPT = 2  # states: the newest, and one to fall back on


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run / "resume"
        self.number, self.saved_entries = 0, 0
        self.last_part: str | None = None
        self.kept: list[Path] = []

    def states(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*.safetensors"))

    def save(self, state: State, entries: list[Record]) -> None:
        """Write the state last: until it is there, nothing points to the new part."""
        self.number, part = self.number + 1, self.last_part
        if new := entries[self.saved_entries :]:
            table = pd.concat([outputs for outputs, _ in new], ignore_index=True)
            rows = [(len(outputs), row) for outputs, row in new]
            table.attrs = {"previous": part, "history": rows}
            part = self.write(table.to_parquet(compression="zstd"), "parquet").name
        self.kept.append(self.write(pack(state | {"part": part}), "safetensors"))
        self.last_part, self.saved_entries = part, len(entries)
        if not new:  # the state to fall back on must not depend on the same last part
            self.kept.pop(-2).unlink(missing_ok=True)
        while len(self.kept) > KEPT:
            self.kept.pop(0).unlink(missing_ok=True)

    def load(self) -> tuple[State, list[Record]] | None:
        """The newest checkpoint that is whole, or None if none was ever saved."""
        faults = []
        for path in reversed(self.states()):
            try:
                state = unpack(self.read(path.name))
                entries = self.read_parts(state["part"])
            except ValueError as fault:
                faults.append(str(fault))
                continue
            if faults:
                warnings.warn(f"{faults[0]} Going on from the previous checkpoint.", stacklevel=2)
            self.number, self.saved_entries = int(path.name.partition("-")[0]), len(entries)
            self.last_part = state["part"]
            self.drop_later()
            return state, entries
        if faults:
            raise ValueError(
                f"{faults[0]} No earlier checkpoint is whole. Put the file back, or start the run "
                f"again by deleting {self.folder.parent}."
            )
        return None

    def drop_later(self) -> None:
        """Remove what a save left when it was cut short or damaged."""
        for path in self.folder.glob("[0-9]*-*"):
            if int(path.name.partition("-")[0]) > self.number:
                path.unlink()
        self.kept = self.states()

    def read_parts(self, name: str | None) -> list[Record]:
        entries: list[Record] = []
        while name:
            table = pd.read_parquet(io.BytesIO(self.read(name)))
            name, rows, end = table.attrs.pop("previous"), table.attrs.pop("history"), len(table)
            for size, row in reversed(rows):
                entries.append((table[end - size : end].reset_index(drop=True), row))
                end -= size
        return entries[::-1]

    def write(self, data: bytes, suffix: str) -> Path:
        """A file's name ends with the checksum of its contents."""
        path = self.folder / f"{self.number:09}-{zlib.crc32(data):08x}.{suffix}"
        write_bytes(path, data)
        return path

    def read(self, name: str) -> bytes:
        if not (path := self.folder / name).is_file():
            raise ValueError(f"The checkpoint file {path} is missing.")
        if not path.stem.endswith(f"-{zlib.crc32(data := path.read_bytes()):08x}"):
            raise ValueError(f"The checkpoint file {path} is damaged.")
        return data


def pack(state: State) -> bytes:
    """Nested values as safetensors. The tensor `json` holds all but the other tensors."""
    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor) -> dict[str, str]:
        tensors[key := str(len(tensors))] = tensor.detach().cpu().contiguous()
        return {"tensor": key}

    text = json.dumps(state, default=set_aside).encode()
    tensors["json"] = torch.tensor(np.frombuffer(text, np.uint8))
    return safetensors.torch.save(tensors)


def unpack(data: bytes) -> State:
    tensors = safetensors.torch.load(data)

    def put_back(value: dict[str, Any]) -> Any:
        return tensors[value["tensor"]].clone() if value.keys() == {"tensor"} else value

    return dict(json.loads(tensors["json"].numpy().tobytes(), object_hook=put_back))
