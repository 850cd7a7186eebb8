package systemd

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

func TestWatchdogIsFedOnlyWhileAlive(t *testing.T) {
	dir, err := os.MkdirTemp("", "notify") // a test's own folder is too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	socket, err := net.ListenPacket("unixgram", filepath.Join(dir, "socket"))
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	t.Setenv("NOTIFY_SOCKET", socket.LocalAddr().String())
	t.Setenv("WATCHDOG_USEC", "40000")
	if err := socket.SetDeadline(time.Now().Add(time.Minute)); err != nil {
		t.Fatal(err)
	}
	// until returns what came before the message.
	until := func(want string) (before []string) {
		t.Helper()
		for buffer := make([]byte, 1024); ; {
			n, _, err := socket.ReadFrom(buffer)
			if err != nil {
				t.Fatalf("no %q after %q: %v", want, before, err)
			}
			if string(buffer[:n]) == want {
				return before
			}
			before = append(before, string(buffer[:n]))
		}
	}

	var trouble atomic.Value
	trouble.Store("")
	service := Connect(slog.New(slog.DiscardHandler))
	go func() {
		_ = service.Run(t.Context(), func() string { return "fine" }, func(context.Context) error {
			if text := trouble.Load().(string); text != "" {
				return errors.New(text)
			}
			return nil
		})
	}()
	service.Waiting("the server", errors.New("refused\nREADY=1"))
	until("STATUS=fine; waiting for the server: refused READY=1")
	until("WATCHDOG=1")
	trouble.Store("a loop")
	until("STATUS=stuck: a loop")
	trouble.Store("the same loop")
	if meanwhile := until("STATUS=stuck: the same loop"); len(meanwhile) > 0 {
		t.Errorf("sent while stuck: %q", meanwhile)
	}
	trouble.Store("")
	until("WATCHDOG=1")
}

func TestEnvFileReadsAsSystemdReadsIt(t *testing.T) {
	environ, complaints := ParseEnvFile("\uFEFF# a comment\r\n; another\n\n  A = 1 \r\nB=\"two words\"\rC=x,\\\ny\nexport D=hunter2\nA=again")
	if diff := cmp.Diff(map[string]string{"A": "again", "B": `"two words"`, "C": "x,y"}, environ); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
	if len(complaints) != 1 || !strings.Contains(complaints[0], "line 8") || strings.Contains(complaints[0], "hunter2") {
		t.Errorf("complaints: %q", complaints)
	}
}
