package monitoring

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/child"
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

// background runs a program in dir until the test ends.
func background(t *testing.T, dir, program string, flags ...string) {
	t.Helper()
	cmd := exec.Command(program, flags...)
	cmd.Dir, cmd.Env = dir, []string{"HOME=" + dir}
	log := filepath.Join(dir, filepath.Base(program)+".log")
	process, err := child.Start(cmd, log)
	expect.NoError(t, err)
	t.Cleanup(func() {
		process.Kill()
		if t.Failed() {
			t.Logf("the end of %s:\n%s", log, child.Tail(log, 20))
		}
	})
}

func freePort(t *testing.T) int {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	defer listener.Close()
	return listener.Addr().(*net.TCPAddr).Port
}

// write returns the path of the new file.
func write(t *testing.T, dir, name string, content []byte) string {
	t.Helper()
	path := filepath.Join(dir, name)
	expect.NoError(t, os.WriteFile(path, content, 0o600))
	return path
}
