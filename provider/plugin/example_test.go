package plugin

import (
	"bufio"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/provider/providertest"
)

func TestContractWithTheExamplePlugin(t *testing.T) {
	t.Parallel()
	// t.TempDir is too long for a socket on macOS.
	dir, err := os.MkdirTemp("", "vk")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	program := filepath.Join(dir, "example")
	build := exec.Command("go", "build", "-o", program, "../../docs/example-plugin")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("build the example: %v\n%s", err, output)
	}

	example := exec.Command(program, "-listen", "unix://"+filepath.Join(dir, "plugin.sock"))
	example.Stderr = t.Output()
	stdout, err := example.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := example.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = example.Process.Signal(syscall.SIGTERM)
		_ = example.Wait()
	})
	address, err := bufio.NewReader(stdout).ReadString('\n')
	if err != nil {
		t.Fatal(err)
	}

	opts := settingsFor(t, strings.TrimSpace(address))
	opts.Timeout = 2 * time.Second
	providertest.Run(t, opts.Open, providertest.Options{Runs: true, Durable: true, NeverRestarts: true, Cancels: true})
}
