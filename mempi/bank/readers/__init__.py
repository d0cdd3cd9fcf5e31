"""Reading users' files: tables of hints or tasks, and logs of episodes as chats or as plain transcripts."""
