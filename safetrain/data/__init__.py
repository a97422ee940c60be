"""The stream of batches and its position, the layouts of batches, and finding and banning bad cuts."""
