"""Saves and restores ``output_dir()``: commits and the final upload."""
