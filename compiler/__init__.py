"""Recipes, how each provider builds and loads an artifact, and the workers that do it."""
