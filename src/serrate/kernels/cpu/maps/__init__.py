"""Maps from 64-bit ids to a fixed number of rows, which dynamic ids and the row cache share.

They run on the host whatever the tables' device, so they are no part of a back end's interface.
"""
