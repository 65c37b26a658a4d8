"""What is known of an event's user and item at its moment: side tables, and earlier events.

`timeline` finds an id's rows by time, for `tables` and `histories` alike. `context` joins them to
rows, by the same code in training and in serving. `reading` and `planning` build it from files, and
`spill` keeps the tables' columns out of memory.
"""
