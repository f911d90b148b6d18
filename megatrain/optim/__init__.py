"""The update rules, when they run, and their threads."""
