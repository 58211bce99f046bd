"""Saving and restoring ``output_dir()``: commits and the final upload."""
