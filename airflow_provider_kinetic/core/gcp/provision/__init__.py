"""Creating and deleting a GKE cluster, its node pools and the resources around it."""
