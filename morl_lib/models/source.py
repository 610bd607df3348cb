"""The options of anything that rests on one pretrained model."""

from typing import Any

from morl_lib.base.settings import Settings, if_given
from morl_lib.models import identity
from morl_lib.models.pretrained import resolve_precision


class Pretrained(Settings):
    revision: str | None = if_given()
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
            "precision": resolve_precision(vars(self)["precision"], name),
        }

    def matches(self, record: dict[str, Any]) -> bool:
        """Whether this is the model of a saved `record`."""
        if record.get("weights") == self.record()["weights"]:
            return True
        return record["revision"] in self.known_as(record["revision"])  # all that older runs have

    def known_as(self, earlier: str = "") -> list[str]:
        return identity.known_as(self.pinned(), earlier)
