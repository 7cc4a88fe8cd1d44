"""Typed settings, the annotated example file, and service templates."""
