"""Files of records, as JSON, as tables in text or as workbooks. `tables.py` is the way in."""
