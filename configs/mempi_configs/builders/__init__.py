"""From a config to the objects that play its episodes."""
