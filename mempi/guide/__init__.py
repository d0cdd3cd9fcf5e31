"""The guide: a backbone with a content head and a decision head."""
