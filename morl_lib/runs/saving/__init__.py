"""The files of a run, and the older formats that still open."""
