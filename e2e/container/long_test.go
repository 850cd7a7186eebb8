package container

import "testing"

// long leaves a test out of `make test`, which has a time limit. `make test-container` runs it.
func long(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("a long test")
	}
}
