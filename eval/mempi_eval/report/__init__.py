"""The report: one self-contained page, and the table in other formats."""
