"""Looking at the corpus as a whole, when a run begins."""

import sys
from collections.abc import Iterable

from safetrain.corpus import filtering, order, scale, streams
from safetrain.corpus.streams import Stream
from safetrain.fuse import Fuse
from safetrain.policy.alarms import Alarm
from safetrain.state.training import Training

_SECONDS = 5.0  # the time that reading the training manifests may take


def survey(training: Training) -> list[Alarm]:
    """Return the alarms about the corpus. One rank calls it, before its loaders start."""
    return Fuse("the look at the corpus").run(_survey, training) or []


def _survey(training: Training) -> list[Alarm]:
    train_loaders = training.train_loaders.values()
    trained = _streams_of(train_loaders)
    if not trained:
        return []
    alarms = [order.unshuffled(stream, _SECONDS / len(trained)) for stream in trained]
    alarms += [filtering.filtered_out(loader) for loader in train_loaders]
    alarms.append(scale.other_scale(_with_features(train_loaders), _with_features(training.valid_loaders.values())))
    sys.modules["lhotse"].close_cached_file_handles()  # Loader workers must not share this process's handles.
    return [alarm for alarm in alarms if alarm is not None]


def _streams_of(loaders: Iterable[object]) -> list[Stream]:
    return [stream for loader in loaders for stream in streams.of_loader(loader)]


def _with_features(loaders: Iterable[object]) -> list[Stream]:
    """Return the streams of those loaders that read stored features."""
    return _streams_of(loader for loader in loaders if streams.reads_features(loader))
