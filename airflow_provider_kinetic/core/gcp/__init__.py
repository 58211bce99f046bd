"""Google Cloud's APIs: GKE, Cloud Build and provisioning."""
