// Package harness gives the end-to-end tests a control plane to share, and nodes
// to run pods on.
package harness

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

// Suite is set up once, by Main.
var Suite struct {
	dir      string
	module   string
	binary   string
	Tools    tools.Paths
	Cluster  *controlplane.ControlPlane
	firstUID uint32
	nodes    atomic.Uint32
	agents   agents
	remote   remoteCluster
}

// Options describe a suite.
type Options struct {
	// Module is the path to the e2e folder.
	Module string
	// IP is the API server's address; empty means loopback.
	IP string
	// DualStack gives pods and Services IPv6 addresses too.
	DualStack bool
	// Configure, if set, changes how the control plane is run.
	Configure func(*controlplane.Options)
	// Started, if set, is called once Suite is set up, with the path of the binary under test.
	Started func(binary string) error
}

// ParseFlags is for a TestMain that needs its flags before Main.
func ParseFlags() {
	if !flag.Parsed() {
		flag.DurationVar(&expect.Patience, "patience", expect.Patience, "how long any one wait may take")
		flag.Parse()
	}
}

// Main runs the tests beside a control plane, and returns the exit code.
func Main(m *testing.M, opts Options) int {
	ParseFlags()
	if err := runSuite(m, opts); err != nil {
		fmt.Fprintln(os.Stderr, "e2e:", err)
		return 1
	}
	return 0
}

func runSuite(m *testing.M, opts Options) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	binary, err := os.ReadFile(cmp.Or(os.Getenv("E2E_VKUBELET"), filepath.Join(opts.Module, "..", "vkubelet")))
	if err != nil {
		return fmt.Errorf("run `make build` first, or set E2E_VKUBELET: %w", err)
	}
	if Suite.Tools, err = tools.Install(ctx, filepath.Join(opts.Module, "tools"), os.Stderr); err != nil {
		return err
	}
	if Suite.dir, err = agent.TempDir("vkubelet-e2e-"); err != nil {
		return err
	}
	defer os.RemoveAll(Suite.dir)
	// A copy can be run by any user, and is safe from a rebuild.
	Suite.binary = filepath.Join(Suite.dir, "vkubelet")
	if err := WriteFile(Suite.binary, binary, 0o755); err != nil {
		return err
	}
	Suite.firstUID, Suite.module = agent.RandomFirstUID(), opts.Module

	audit, err := Audit(Suite.dir).Flags(suiteAudit)
	if err != nil {
		return err
	}
	cluster := controlplane.Options{
		Tools: Suite.Tools, Dir: filepath.Join(Suite.dir, "cluster"), IP: opts.IP, DualStack: opts.DualStack, APIServerFlags: audit,
	}
	if opts.Configure != nil {
		opts.Configure(&cluster)
	}
	if Suite.Cluster, err = controlplane.Start(ctx, cluster); err != nil {
		return err
	}
	defer Suite.Cluster.Stop()
	defer Suite.remote.stop()
	if opts.Started != nil {
		if err := opts.Started(Suite.binary); err != nil {
			return err
		}
	}

	// An interrupt, or the panic of go test's time limit, would skip the tests' clean-ups.
	if limit := flag.Lookup("test.timeout").Value.(flag.Getter).Get().(time.Duration); limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, limit-limit/10)
		defer cancel()
	}
	done := make(chan int, 1)
	go func() { done <- m.Run() }()
	select {
	case code := <-done:
		if code != 0 {
			return errors.New("tests failed")
		}
		return nil
	case <-ctx.Done():
		Suite.agents.abandon()
		return fmt.Errorf("cut short: %w", context.Cause(ctx))
	}
}

// WriteFile sets the mode whatever the umask.
func WriteFile(path string, content []byte, mode os.FileMode) error {
	if err := os.WriteFile(path, content, mode); err != nil {
		return err
	}
	return os.Chmod(path, mode)
}
