package monitoring

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

const deployDir = "../../deploy"

// programs is set up once, by TestMain.
var programs tools.Monitoring

func TestMain(m *testing.M) {
	var err error
	if programs, err = tools.InstallMonitoring(context.Background(), "../tools", os.Stderr); err != nil {
		fmt.Fprintln(os.Stderr, "e2e:", err)
		os.Exit(1)
	}
	os.Exit(harness.Main(m, harness.Options{Module: ".."}))
}

// write returns the path of the new file.
func write(t *testing.T, dir, name string, content []byte) string {
	t.Helper()
	path := filepath.Join(dir, name)
	expect.NoError(t, os.WriteFile(path, content, 0o600))
	return path
}
