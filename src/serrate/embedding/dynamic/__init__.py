"""Dynamic ids: raw 64-bit ids, admitted to a table's rows and evicted from them."""
