"""Web tasks, on BrowserGym."""
