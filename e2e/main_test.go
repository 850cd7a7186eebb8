// Package e2e drives the built vkubelet binary against a real control plane.
//
// Run it with `make test-e2e`. All tests share one control plane; each has a node
// and a namespace of its own, and its agent has the rights of system:node:<name> only.
package e2e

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
	"github.com/vkubelet/vkubelet/e2e/tools"
)

// patience bounds every wait. It is generous because it says nothing about speed.
var patience time.Duration

// suite is set up once, by TestMain.
var suite struct {
	dir      string
	binary   string
	tools    tools.Paths
	cluster  *controlplane.ControlPlane
	firstUID uint32
	nodes    atomic.Uint32
	agents   agents
}

func TestMain(m *testing.M) {
	flag.DurationVar(&patience, "patience", 2*time.Minute, "how long any one wait may take")
	flag.Parse()
	if err := runSuite(m); err != nil {
		fmt.Fprintln(os.Stderr, "e2e:", err)
		os.Exit(1)
	}
}

func runSuite(m *testing.M) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	binary, err := os.ReadFile(cmp.Or(os.Getenv("E2E_VKUBELET"), "../vkubelet"))
	if err != nil {
		return fmt.Errorf("run `make build` first, or set E2E_VKUBELET: %w", err)
	}
	if suite.tools, err = tools.Install(ctx, "tools", os.Stderr); err != nil {
		return err
	}
	if suite.dir, err = agent.TempDir("vkubelet-e2e-"); err != nil {
		return err
	}
	defer os.RemoveAll(suite.dir)
	// A copy can be run by any user, and is safe from a rebuild.
	suite.binary = filepath.Join(suite.dir, "vkubelet")
	if err := writeFile(suite.binary, binary, 0o755); err != nil {
		return err
	}
	suite.firstUID = agent.RandomFirstUID()

	audit, err := auditFlags()
	if err != nil {
		return err
	}
	suite.cluster, err = controlplane.Start(ctx, controlplane.Options{
		Tools: suite.tools, Dir: filepath.Join(suite.dir, "cluster"), APIServerFlags: audit,
	})
	if err != nil {
		return err
	}
	defer suite.cluster.Stop()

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
		suite.agents.abandon()
		return fmt.Errorf("cut short: %w", context.Cause(ctx))
	}
}

// writeFile sets the mode whatever the umask.
func writeFile(path string, content []byte, mode os.FileMode) error {
	if err := os.WriteFile(path, content, mode); err != nil {
		return err
	}
	return os.Chmod(path, mode)
}
