"""The typer commands and their rendering."""
