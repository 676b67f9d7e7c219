# The Cloud Storage emulator for the object store tests. Building it needs Go.
GCS_EMULATOR := build/gcs/fake-gcs-server

$(GCS_EMULATOR):
	GOBIN=$(CURDIR)/$(@D) go install github.com/fsouza/fake-gcs-server@v1.56.1

test-runners: $(GCS_EMULATOR)
