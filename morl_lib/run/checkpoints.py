"""What a run needs to go on, in its folder `resume`. `docs/runs.md` gives the format.

Each save adds the new outputs to a chain of parts, so its cost does not grow with the history.
"""

import io
import json
import warnings
import zlib
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import Tensor

from morl_lib.base.storage import write_bytes
from morl_lib.learners.job import Record, State
from morl_lib.run.entries import Entries, Read

KEPT = 2  # states: the newest, and one to fall back on


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run / "resume"
        self.number, self.saved_entries = 0, 0
        self.last_part: str | None = None
        self.kept: list[Path] = []
        self.opened: tuple[str, pd.DataFrame] | None = None  # the part that was last read

    def states(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*.safetensors"))

    def save(self, state: State, entries: Sequence[Record], count: int | None = None) -> list[Read]:
        """Save the first `count` entries, and return how to read each new one back.

        The state is written last: until it is there, nothing points to the new part.
        """
        self.number, part, reads = self.number + 1, self.last_part, []
        if new := entries[self.saved_entries : count]:
            table = pd.concat([outputs for outputs, _ in new], ignore_index=True)
            rows = [(len(outputs), row) for outputs, row in new]
            table.attrs = {"previous": part, "history": rows}
            part = self.write(table.to_parquet(compression="zstd"), "parquet").name
            reads = self.reads(part, [size for size, _ in rows])
        self.kept.append(self.write(pack(state | {"part": part}), "safetensors"))
        self.last_part, self.saved_entries = part, self.saved_entries + len(new)
        if not new:  # the state to fall back on must not depend on the same last part
            self.kept.pop(-2).unlink(missing_ok=True)
        while len(self.kept) > KEPT:
            self.kept.pop(0).unlink(missing_ok=True)
        return reads

    def load(self) -> tuple[State, Entries] | None:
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

    def read_parts(self, name: str | None) -> Entries:
        """Check each part, and keep only its rows of the history."""
        records: list[tuple[Read, dict[Any, Any]]] = []
        while name:
            attrs = pd.read_parquet(io.BytesIO(self.read(name)), columns=["step"]).attrs
            sizes, rows = zip(*attrs["history"], strict=True)
            records[:0] = zip(self.reads(name, sizes), rows, strict=True)
            name = attrs["previous"]
        return Entries(records)

    def reads(self, part: str, sizes: Sequence[int]) -> list[Read]:
        ends = accumulate(sizes, initial=0)
        return [partial(self.read_batch, part, start, end) for start, end in pairwise(ends)]

    def read_batch(self, part: str, start: int, end: int) -> pd.DataFrame:
        if not self.opened or self.opened[0] != part:
            self.opened = part, pd.read_parquet(io.BytesIO(self.read(part)))
            self.opened[1].attrs.clear()
        return self.opened[1][start:end].reset_index(drop=True)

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
