"""Looking at the corpus as a whole, when a run begins."""

import sys
from typing import Any

from safetrain.corpus import filtering, order, scale, streams
from safetrain.corpus.streams import Stream
from safetrain.fuse import Fuse
from safetrain.policy.alarms import Alarm
from safetrain.state.training import Training

_SECONDS = 5.0  # for reading the training manifests


def survey(training: Training) -> list[Alarm]:
    """One rank calls it, before its loaders start."""
    return Fuse("the look at the corpus").run(_survey, training) or []


def _survey(training: Training) -> list[Alarm]:
    trained = [stream for loader in training.train_loaders.values() for stream in streams.of_loader(loader)]
    if not trained:
        return []
    alarms = [order.unshuffled(stream, _SECONDS / len(trained)) for stream in trained]
    alarms += map(filtering.filtered_out, training.train_loaders.values())
    alarms.append(scale.other_scale(_stored(training.train_loaders), _stored(training.valid_loaders)))
    sys.modules["lhotse"].close_cached_file_handles()  # Loader workers must not share this process's handles.
    return [alarm for alarm in alarms if alarm is not None]


def _stored(loaders: dict[str, Any]) -> list[Stream]:
    return [
        stream for loader in filter(streams.reads_features, loaders.values()) for stream in streams.of_loader(loader)
    ]
