"""Readers and writers of records in JSONL, JSON, CSV, TSV, xlsx and Parquet files."""
