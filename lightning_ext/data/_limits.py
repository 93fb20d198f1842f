"""How large an input may be. Each limit is checked before the memory past it is taken."""

MAX_CELL_LENGTH = 1_000_000
MAX_RECORD_LENGTH = 16_000_000  # characters in one line of text, or in one JSON record
MAX_COLUMNS = 20_000  # Excel has 16,384
MAX_CLASSES = 10_000
MAX_JSON_DEPTH = 64
MAX_UNPACKED_BYTES = 2**30  # a gzip or zip file, or one row group of a Parquet file
MAX_WORKBOOK_BYTES = 2**29
