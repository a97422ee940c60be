"""The stream of batches and its position, batch layouts, and violation and banning bad cuts."""
