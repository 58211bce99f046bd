"""The backend that runs jobs as processes on this machine."""
