"""The launcher: the elastic agent, worker start-up, threads and devices."""
