"""The collectives of a step, over a process group or through shared memory."""
