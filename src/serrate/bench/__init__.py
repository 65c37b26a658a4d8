"""The work behind `serrate bench`: workloads, peers, timing and reports."""
