"""Record the core as it now stands as the released one, after a change that is meant to ship."""

from morl_lib.runs.identity import edits
from morl_lib.runs.saving.storage import write_json


def checksums():
    """Copies of notebook 01 outlive a release, so each release's `step` stays on the list."""
    core = {name: edits.checksum(statement) for name, statement in edits.CORE.items()}
    return {"core": core, "steps": list(dict.fromkeys([*edits.RELEASED["steps"], core["step"]]))}


if __name__ == "__main__":
    write_json(edits.RELEASED_FILE, checksums())
