"""The largest input that is read. Anything past a limit is refused as soon as it is met."""

MAX_COLUMNS = 10_000
MAX_LINE_BYTES = 4 << 20
MAX_LIST_LENGTH = 100_000
MAX_TABLE_ROWS = 2_000_000_000  # The cache holds rows as int32.
