"""Reading what users have: conversations in any API's format, logs of episodes, and tables."""
