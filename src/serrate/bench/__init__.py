"""The work behind `serrate bench`: a harness here, a folder for each command, and `peers/`.

A benchmark builds its contenders, calls `check_agreement` on their results, times them with `race`
or `usage_of`, and adds the timings to a `Report`.
"""
