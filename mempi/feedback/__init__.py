"""What comes back from a guide in production: the records, its measured effect, and the update from them."""
