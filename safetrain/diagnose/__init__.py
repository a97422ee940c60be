"""Tools that explain a run, a file, a corpus or a machine."""
