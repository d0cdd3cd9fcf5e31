"""The episode table: every hint that was proposed, and every episode that was paid for."""
