package agent

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
)

// lateHost is a provider whose host begins to shut down while it opens, and whose
// pods stop only after the start-up has failed.
type lateHost struct {
	provider.Provider
	dir       string
	shutDown  func()
	suspended bool
}

func (h *lateHost) await(ctx context.Context, file, text string) error {
	return wait.PollUntilContextTimeout(ctx, time.Millisecond, time.Minute, true, func(context.Context) (bool, error) {
		content, _ := os.ReadFile(filepath.Join(h.dir, file))
		return strings.Contains(string(content), text), nil
	})
}

func (h *lateHost) Open(ctx context.Context, _ provider.Host) (provider.Provider, error) {
	h.shutDown()
	return h, h.await(context.WithoutCancel(ctx), "asked", "is-system-running")
}

func (h *lateHost) Run(ctx context.Context) error {
	<-ctx.Done()
	return nil
}

func (h *lateHost) Node(context.Context) (provider.NodeInfo, error) { return provider.NodeInfo{}, nil }
func (h *lateHost) List(context.Context) ([]types.UID, error)       { return nil, nil }

func (h *lateHost) Suspend(ctx context.Context, _ time.Time) error {
	err := h.await(ctx, "log", "VKUBELET_STARTUP_TIMEOUT")
	h.suspended = err == nil
	return err
}

func TestPodsAreStoppedIfTheHostShutsDownDuringTheStartUp(t *testing.T) {
	check := func(errs ...error) {
		t.Helper()
		if err := errors.Join(errs...); err != nil {
			t.Fatal(err)
		}
	}
	dir, err := os.MkdirTemp("", "agent") // a socket's path must be short
	check(err)
	defer os.RemoveAll(dir)
	systemd, err := net.ListenPacket("unixgram", filepath.Join(dir, "notify"))
	check(err, os.WriteFile(filepath.Join(dir, "systemctl"), []byte("#!/bin/sh\necho $1 >"+dir+"/asked\necho stopping\n"), 0o700))
	defer systemd.Close()
	go func() {
		for err := error(nil); err == nil; {
			_, _, err = systemd.ReadFrom(make([]byte, 1024))
		}
	}()
	t.Setenv("NOTIFY_SOCKET", systemd.LocalAddr().String())
	t.Setenv("PATH", dir)

	state, err := statedir.Open(t.TempDir(), statedir.Tenant{Node: "edge", Provider: "late"})
	check(err)
	check(state.Bind(), state.Close())
	away := httptest.NewTLSServer(nil)
	defer away.Close()
	creds, err := kube.Cluster{Server: away.URL, Unverified: true}.WithToken("")
	check(err)
	log, err := os.Create(filepath.Join(dir, "log"))
	check(err)
	defer log.Close()

	ctx, shutDown := context.WithCancel(t.Context())
	defer shutDown()
	host := &lateHost{dir: dir, shutDown: shutDown}
	c := &config.Config{
		NodeName: "edge", Provider: "late", StateDir: setting.Path(state.Path()), Credentials: creds,
		Kind: provider.Kind{Capabilities: provider.Capabilities{HostLocal: true}}, ProviderSettings: host,
		ShutdownGrace: time.Minute, StartupTimeout: time.Millisecond,
	}
	if err := Run(ctx, Options{Config: c, Log: slog.New(slog.NewTextHandler(log, nil))}); err != nil || !host.suspended {
		t.Errorf("Run returned %v; the pods were stopped: %t", err, host.suspended)
	}
}
