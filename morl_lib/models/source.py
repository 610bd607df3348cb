"""The options of anything that rests on one pretrained model."""

from typing import Any

from morl_lib.base.settings import Settings
from morl_lib.models import identity
from morl_lib.models.pretrained import resolve_precision

COMMIT_LENGTH = 40  # a folder's revision is a shorter checksum


class Pretrained(Settings):
    revision: str | None = None
    """A commit, tag or branch on the hub; by default the latest."""

    def pinned(self) -> str:
        """The name to load by."""
        options = vars(self)
        name: str = options.get("name") or options["model"]
        return f"{name}@{self.revision}" if self.revision else name

    def record(self) -> dict[str, Any]:
        """What a run saves of the model, in its provenance."""
        name = self.pinned()
        return {
            "revision": identity.revision(name),
            "weights": identity.fingerprint(name),
            "token_ids": identity.token_ids(name),
            "precision": resolve_precision(vars(self)["precision"], name),
        }

    def matches(self, record: dict[str, Any]) -> bool:
        """Whether this is the model of a saved `record`."""
        now = self.record()
        if record["revision"] == now["revision"]:
            return True
        if "weights" not in record:  # the first release saved only the revision, so look that up
            if not len(record["revision"]) == len(now["revision"]) == COMMIT_LENGTH:
                return False
            try:
                record = self.model_copy(update={"revision": record["revision"]}).record()
            except (OSError, ValueError):  # the commit is gone, or cannot be reached
                return False
        return all(record[key] == now[key] for key in ("weights", "token_ids") if key in record)
