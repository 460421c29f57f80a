"""CSV, JSON and Parquet files as Arrow columns, and what each column means."""
