"""Picks a config for each fusion."""
