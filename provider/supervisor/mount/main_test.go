//go:build linux

package mount

import (
	"os"
	"testing"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

func TestMain(m *testing.M) { os.Exit(isolate.Main(m)) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
