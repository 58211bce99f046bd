"""Installing a job's requirements, at its start or in an image build."""
