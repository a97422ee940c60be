"""One rank's streams of batches. A `Feed` wraps one loader, and knows its position in the loader's pass."""

from safetrain.data.feed.feed import Feed
from safetrain.data.feed.feeds import Feeds
from safetrain.data.feed.fetched import Fetched

__all__ = ["Feed", "Feeds", "Fetched"]
