"""One page that tells what a workspace holds, with its figures for a paper. Start at `build.py`."""
