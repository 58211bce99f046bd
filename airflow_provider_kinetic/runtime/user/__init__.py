"""Code that runs in the function's own process. It has no storage client."""
