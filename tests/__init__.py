import gc

# The libraries make millions of objects as they are imported, and each full collection walks them all. The
# tests start hundreds of processes, so they collect less often.
gc.set_threshold(100_000)
