"""Logs of episodes, as chats, as traces or as plain transcripts. `logs.py` is the way in."""
