"""Where a rank of a trial starts. It is the launcher's own worker, with a harness around the script."""

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from safetrain.diagnose.verify import orders
from safetrain.launch import mailbox, worker
from safetrain.patching import Patches

if TYPE_CHECKING:
    from safetrain.run.launched import Launch


def main() -> None:
    notes = orders.Notes(Path(os.environ.pop(orders.VARIABLE)))
    # Temporary files go to the mailbox, which the launcher deletes. Its path is short, as that of the sockets of a
    # loader's workers must be.
    temporary = Path(os.environ[mailbox.VARIABLE])
    os.environ["TMPDIR"] = str(temporary)
    tempfile.tempdir = str(temporary)

    def make_harness(patches: Patches, launch: "Launch") -> worker.Guarding:
        from safetrain.diagnose.verify import harness

        kind = harness.Guarded if notes.orders().guarded else harness.Plain
        return kind(patches, launch, notes, temporary)

    worker.main(make_harness)
